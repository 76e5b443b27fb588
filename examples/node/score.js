// Score raw rows with a model from `leanrec export`.
//
//   npm install
//   node score.js MODEL.onnx ROWS.json
//
// ROWS.json is a list of objects. JavaScript rounds integers above 2^53, so give long IDs as text.

import { readFileSync } from "node:fs";
import { inflateSync } from "node:zlib";
import * as ort from "onnxruntime-web";
import xxhash from "xxhash-wasm";

const PADDING = -(2n ** 63n);
const MISSING = PADDING + 1n;
const { h64 } = await xxhash();

// The key of an ID, as docs/data.md defines it. In a `whole` column, 7.0 is 7.
function key(cell, whole) {
  if (typeof cell === "number" && Math.abs(cell) >= 2 ** 53) {
    throw new Error(`The ID ${cell} has lost digits. Give it as text.`);
  }
  let text = String(cell ?? "");
  if (text === "") return MISSING;
  if (whole && /^-?\d{1,15}\.0+$/.test(text)) text = text.replace(/\.0+$/, "");
  if (/^(0|-?[1-9]\d*)$/.test(text) && BigInt(text) > MISSING && BigInt(text) < -PADDING) {
    return BigInt(text);
  }
  const hash = BigInt.asIntN(64, h64(/^(true|false)$/i.test(text) ? text.toLowerCase() : text));
  return hash <= MISSING ? hash + 2n : hash;
}

// A time is UTC seconds, or ISO text with a zone.
function seconds(cell) {
  if (cell == null) return MISSING;
  return BigInt(Math.floor(typeof cell === "number" ? cell : Date.parse(cell) / 1000));
}

function tensor({ name, role, whole }, rows) {
  const cells = rows.map((row) => row[name]);
  if (role === "numeric") {
    return new ort.Tensor("float64", Float64Array.from(cells, (cell) => cell ?? NaN));
  }
  if (role !== "list") {
    const read = role === "time" ? seconds : (cell) => key(cell, whole);
    return new ort.Tensor("int64", BigInt64Array.from(cells, read));
  }
  const length = cells.reduce((longest, list) => Math.max(longest, list?.length ?? 0), 1);
  const keys = new BigInt64Array(rows.length * length).fill(PADDING);
  cells.forEach((list, row) => keys.set((list ?? []).map((item) => key(item, whole)), row * length));
  return new ort.Tensor("int64", keys, [rows.length, length]);
}

// The columns are in the file's `leanrec_schema` property, which this runtime does not show.
function columns(file) {
  const start = file.lastIndexOf("leanrec_schema");
  const encoded = /eN[A-Za-z0-9+/=]+/.exec(file.toString("latin1", start))[0];
  return JSON.parse(inflateSync(Buffer.from(encoded, "base64"))).columns;
}

const file = readFileSync(process.argv[2]);
const rows = JSON.parse(readFileSync(process.argv[3], "utf8"));
const session = await ort.InferenceSession.create(file);
const inputs = columns(file).map((column) => [column.name, tensor(column, rows)]);
const { score } = await session.run(Object.fromEntries(inputs));
console.log(JSON.stringify(Array.from(score.data)));
