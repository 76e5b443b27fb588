// The Node half of bundles.py: microseconds of processor time a row, for the bundle and for ONNX.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import { pathToFileURL } from "node:url";

const [folder, peers] = process.argv.slice(2);
const ort = createRequire(join(peers, "any.js"))("onnxruntime-web");
ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(readFileSync(join(folder, "model.onnx")));
const model = await (await import(pathToFileURL(join(folder, "wasm", "model.mjs")))).load();
const { rows, keys } = JSON.parse(readFileSync(join(folder, "rows.json"), "utf8"));
const tensor = (key) => new ort.Tensor("int64", BigInt64Array.of(BigInt(key)), [1]);
const feeds = keys.map((row) => Object.fromEntries(row.map(([name, key]) => [name, tensor(key)])));

async function microseconds(work, count) {
  const start = process.cpuUsage();
  await work();
  const { user, system } = process.cpuUsage(start);
  return (user + system) / count;
}

for (const [at, feed] of feeds.entries()) {
  const apart = (await session.run(feed)).score.data[0] - model.predict([rows[at]])[0];
  if (!(Math.abs(apart) < 1e-4)) throw new Error("The two give other scores.");
}
const best = [Infinity, Infinity];
for (let turn = 0; turn < 7; turn++) {
  const ours = () => rows.forEach((row) => model.predict([row]));
  const theirs = async () => {
    for (const feed of feeds) await session.run(feed);
  };
  best[0] = Math.min(best[0], await microseconds(ours, rows.length));
  best[1] = Math.min(best[1], await microseconds(theirs, feeds.length));
}
console.log(JSON.stringify(best));
