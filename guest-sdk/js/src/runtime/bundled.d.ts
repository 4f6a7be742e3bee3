// What builder/bundle.js supplies.

/** The user's main module. */
declare module "fthost-main" {}

declare const FTHOST_SOURCE_MAP: string;
