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
const DIGITS = ["0", "1"];
const TRUTHS = ["false", "true"];
const { h64 } = await xxhash();

// The key of an ID, as docs/data.md defines it. `whole` and `holds` are the column's.
function key(cell, { whole, holds }) {
  if (typeof cell === "number" && Math.abs(cell) >= 2 ** 53) {
    throw new Error(`The ID ${cell} has lost digits. Give it as text.`);
  }
  let text = String(cell ?? "");
  if (holds && holds !== "exact") {
    text = text.replace(/^[ \t\r\n\u00a0]+|[ \t\r\n\u00a0]+$/g, "").normalize("NFC");
  }
  if (text === "") return MISSING;
  if (/^(true|false)$/i.test(text)) text = text.toLowerCase();
  if (holds === "duration") throw new Error("This script does not read durations as IDs.");
  if (holds === "interval") text = text.replace(/\.0(?=[,)\]])/g, "");
  if (holds === "number") text = text.replace(/^(-?\d+\.\d+?)0+$/, "$1");
  if (whole || holds) {
    const integer = /^(0|-?[1-9]\d*)\.0+$/.exec(text)?.[1];
    if (integer && Math.abs(integer) < 2 ** 53) text = integer;
    const [from, to] = holds === "boolean" ? [DIGITS, TRUTHS] : [TRUTHS, DIGITS];
    text = to[from.indexOf(text)] ?? text;
  }
  if (/^(0|-?[1-9]\d*)$/.test(text) && BigInt(text) > MISSING && BigInt(text) < -PADDING) {
    return BigInt(text);
  }
  const hash = BigInt.asIntN(64, h64(text));
  return hash <= MISSING ? hash + 2n : hash;
}

// A time is UTC seconds or milliseconds since 1985, or ISO text with a zone.
function seconds(cell) {
  if (cell == null || cell === "") return MISSING;
  if (typeof cell === "string" && /^\d{4}-.*(Z|[+-]\d\d:\d\d)$/.test(cell)) {
    return BigInt(Math.floor(Date.parse(cell) / 1000));
  }
  const found = [cell, cell / 1000].find((value) => value > 5e8 && value < 5e9);
  if (typeof cell !== "number" || !found) {
    throw new Error(`Give the time ${cell} as ISO text with a zone.`);
  }
  return BigInt(Math.floor(found));
}

// A duration is its seconds.
function number(cell) {
  if (cell == null || cell === "") return NaN;
  if (typeof cell === "string") throw new Error(`Give ${cell} as a number, and not as text.`);
  return Number(cell);
}

function tensor(column, rows) {
  const cells = rows.map((row) => row[column.name]);
  const id = (cell) => key(cell, column);
  if (column.role === "numeric") {
    return new ort.Tensor("float64", Float64Array.from(cells, number));
  }
  if (column.role !== "list") {
    return new ort.Tensor("int64", BigInt64Array.from(cells, column.role === "time" ? seconds : id));
  }
  const length = cells.reduce((longest, list) => Math.max(longest, list?.length ?? 0), 1);
  const keys = new BigInt64Array(rows.length * length).fill(PADDING);
  cells.forEach((list, row) => keys.set((list ?? []).map(id), row * length));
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
