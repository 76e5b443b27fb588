// Answers calls of a bundle's methods, one line of JSON each.
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

const model = await (await import(pathToFileURL(process.argv[2]))).load();
const untagged = (_, value) => {
  if (value?.$bigint) return BigInt(value.$bigint);
  return value?.$number ? Number(value.$number) : value;
};
const tagged = (_, value) => (typeof value === "bigint" ? { $bigint: `${value}` } : value);

for await (const line of createInterface({ input: process.stdin })) {
  const [name, ...values] = JSON.parse(line, untagged);
  let answer;
  try {
    answer = { result: values.length ? model[name](...values) : model[name] };
  } catch (error) {
    answer = error.constructor === Error ? { error: error.message } : { crash: error.stack };
  }
  console.log(JSON.stringify(answer, tagged));
}
