import { current } from "fthost:train/budget@0.1.0";

import { type Details, parseDetails } from "./details.ts";

export interface Usage {
  limitBytes: number;
  /** Held now by open runs and trainers, on the fullest device. */
  heldBytes: number;
  /** The most that was held at once. */
  peakBytes: number;
  /** The same for each device. */
  details: Details;
}

/** The experiment's memory budget, and how much of it is held. */
export function budget(): Usage {
  const { limitBytes, heldBytes, peakBytes, details } = current();
  return {
    limitBytes: Number(limitBytes),
    heldBytes: Number(heldBytes),
    peakBytes: Number(peakBytes),
    details: parseDetails(details),
  };
}
