// Score raw rows with a bundle from `leanrec export MODEL --bundle DIR`. There is nothing to install.
//
//   node bundle.js DIR ROWS.json

import { readFileSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";

const [folder, rows] = process.argv.slice(2);
const { load } = await import(pathToFileURL(join(folder, "model.mjs")));
const model = await load();
console.log(JSON.stringify(model.predict(JSON.parse(readFileSync(rows, "utf8")))));
