// Calls `runExp` in a loop. Each call gives back all the memory that it took.

import { args, budget, readConfig, runExp } from "fthost";

const config = readConfig(args[0] ?? "train.yaml");
for (let call = 1; call <= 5; call++) {
  const report = runExp(config);
  const loss = (report.trainLoss ?? NaN).toFixed(4);
  const [peak, planned] = [report.peakBytes, report.plannedBytes].map((bytes) => Math.floor(bytes / 2 ** 20));
  const held = budget().heldBytes;
  console.log(`call ${call}: loss ${loss}, peak ${peak} of ${planned} MiB planned, ${held} bytes held afterwards`);
}
