// Calls a bundle with random values. Prints how many calls were answered, and how many refused.
import assert from "node:assert";
import { pathToFileURL } from "node:url";

const model = await (await import(pathToFileURL(process.argv[2]))).load();
let state = 1;
const below = (limit) => (state = (state * 48271) % 2147483647) % limit;
const pick = (values) => values[below(values.length)];
const PIECES = ["u7", "30", ".", ",", "|", "e", "-", " ", "(", ")", "\u0301", "é", "\ud83d", "🙂"];
const MAKERS = [
  () => Array.from({ length: below(6) }, () => pick([...PIECES, "2023-11-20", "T05:06"])).join(""),
  () => pick(PIECES).repeat(below(3) ? below(99) : below(30_000)),
  () => pick([0, -0, NaN, Infinity, 2 ** 53, 1e-320, 2.5, below(1000), below(2 ** 31) * 997]),
  () => pick([30n, -(2n ** 63n), 10n ** 400n, true, null, undefined, "hats-1"]),
  () => pick([{}, Symbol("s"), () => 1, new Date(NaN), new Date(8e15), new Date(below(2e9) * 1e3)]),
  () => pick([new Int32Array(below(9)), new BigInt64Array(3), new DataView(new ArrayBuffer(1)), Array(9)]),
  () => Array.from({ length: below(4) }, value),
];
const value = () => pick(MAKERS)();

const blank = Object.fromEntries(model.columns.map((name) => [name, null]));
const before = model.predict([blank]);
const calls = [() => model.predict([blank, { ...blank, [pick(model.columns)]: value() }])];
if (process.argv[3]) {
  calls.push(() => model.recommend({ history: value(), exclude: value(), k: pick([1, 1e9, 0.5]) }));
  calls.push(() => model.similar(value(), { candidates: value() }));
}
const counts = [0, 0];
for (let round = 0; round < 6000; round++) {
  try {
    assert(pick(calls)().flat().every((one) => Number.isFinite(one.score ?? one)));
    counts[0]++;
  } catch (error) {
    assert(error.constructor === Error && !error.message.includes("with code"), error);
    counts[1]++;
  }
}
assert.deepStrictEqual(model.predict([blank]), before);
console.log(counts.join(" "));
