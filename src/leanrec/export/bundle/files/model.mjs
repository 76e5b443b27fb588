// A leanrec bundle: `const model = await load(); model.predict([{ user: "u1", price: 3 }])`.

const [MISSING, TEXT, INTEGER, NUMBER, LIST, NFC_TEXT] = [0, 1, 2, 3, 4, 5];
const [PAST_LIMIT, UNKNOWN_ITEM] = [4, 5];
const CELL = 16; // bytes
const RESULT = 24;
const BLOCK_BYTES = 2 ** 22;
const ACCENT = /[\p{M}\u1160-\u11ff]/u;
const UNREAD = "is not a value that a bundle reads there";
const encoder = new TextEncoder();
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

/** With no source, it reads the model.wasm beside this file. */
export async function load(source = new URL("model.wasm", import.meta.url)) {
  if (source instanceof URL && source.protocol === "file:") {
    const files = "node:fs/promises"; // in a variable, so that bundlers pass over it
    source = await (await import(/* webpackIgnore: true */ /* @vite-ignore */ files)).readFile(source);
  } else if (source instanceof URL || typeof source === "string") {
    source = await fetch(source);
  }
  if (source.ok === false) throw new Error(`Cannot fetch ${source.url}: status ${source.status}.`);
  const loaded = await WebAssembly.instantiate(source.ok ? await source.arrayBuffer() : source);
  return new Model((loaded.instance ?? loaded).exports);
}

const plain = (name) =>
  name.replace(/:(token|float)(_seq)?$/, "").replace(/[\s_]+/g, "").toUpperCase().toLowerCase();
const isList = (value) => Array.isArray(value) || (ArrayBuffer.isView(value) && "length" in value);

function refusal(column, value, cause = UNREAD) {
  let shown = `this ${isList(value) ? "list" : typeof value}`;
  if (typeof value === "string") shown = JSON.stringify(value.slice(0, 80));
  if (typeof value === "number" || value == null) shown = `${value}`;
  return new Error(`Column ${JSON.stringify(column.name)}: ${shown} ${cause}.`);
}

class Model {
  #wasm;
  #model;
  #about;
  #columns;
  #spellings = new Map();
  #free; // where the memory of a call starts
  #top; // and where it has got to
  #items; // in the lists of a call
  #bytes = new Uint8Array();
  #view;

  constructor(wasm) {
    this.#wasm = wasm;
    this.#top = wasm.__heap_base.value;
    this.#model = this.#take(wasm.leanrec_model_size());
    this.#free = this.#top;
    this.#check(wasm.leanrec_open(this.#model, wasm.leanrec_model_size()));
    const start = wasm.leanrec_about(this.#model) >>> 0;
    this.#about = JSON.parse(this.#text(start, this.#bytes.indexOf(0, start) - start));
    this.#columns = this.#about.columns.map(([name, role, tidied]) => ({ name, role, tidied }));
    this.columns = this.#columns.map((column) => column.name);
    this.outputs = [...this.#about.outputs];
  }

  /** A number for each row, or a list in the order of `outputs` if there are several. */
  predict(rows) {
    if (!Array.isArray(rows)) throw new TypeError("Give a list of rows. Pass one row as [row].");
    const columns = this.#columns;
    const outputs = this.#about.outputs.length;
    const given = [];
    const scores = [];
    while (scores.length < rows.length) {
      const first = scores.length;
      const most = Math.min(rows.length - first, Math.ceil(BLOCK_BYTES / this.#about.scratch[1]));
      const error = this.#start();
      const cells = this.#take(most * columns.length * CELL);
      let size = 0;
      for (let at = cells; size < most && !(size && this.#isFull()); size++) {
        const row = rows[first + size];
        if (typeof row !== "object" || !row) throw new TypeError("Each row must be an object.");
        for (let place = 0; place < columns.length; place++, at += CELL) {
          const key = this.#keyIn(row, columns[place]);
          given[place] ||= key !== undefined;
          this.#put(at, key === undefined ? null : row[key], columns[place]);
        }
      }
      const out = this.#take(8 * size * outputs);
      const room = this.#needed(size);
      const code = this.#wasm.leanrec_predict(this.#model, cells, size, out, this.#take(room), room, error);
      if (code) {
        const column = columns[this.#view.getInt32(error + 8, true)];
        const row = rows[first + this.#view.getInt32(error, true)];
        this.#check(code, column, column && row[this.#keyIn(row, column)]);
      }
      for (let at = out; scores.length < first + size; at += 8 * outputs) {
        const score = this.#view.getFloat64(at, true);
        scores.push(outputs > 1 ? [...new Float64Array(this.#bytes.buffer, at, outputs)] : score);
      }
    }
    for (const places of rows.length ? this.#about.needs : []) {
      if (places.some((place) => given[place])) continue;
      throw new Error(`There is no column ${JSON.stringify(columns[places[0]].name)} in the rows.`);
    }
    return scores;
  }

  /** The best items for a history, oldest first, or else for a user whom the model knows. */
  recommend({ user, history, ...choice } = {}) {
    if (this.#about.items && history == null && (user == null || !this.#about.users)) {
      throw new Error(`Give a history${this.#about.users ? " or a user" : ""}.`);
    }
    return this.#rank(this.#wasm.leanrec_recommend, this.#columns[0], user, history, choice);
  }

  /** The other items whose vectors are nearest to this one's. */
  similar(item, choice = {}) {
    return this.#rank(this.#wasm.leanrec_similar, this.#columns[1], item, null, choice);
  }

  #rank(call, subjectColumn, subject, history, { k = 10, candidates, exclude, ...others }) {
    if (!call) throw new Error("This model was trained on labelled rows, and only predicts.");
    for (const name in others) throw new Error(`There is no option ${JSON.stringify(name)}.`);
    if (!Number.isInteger(k) || k < 1) throw new Error("k must be a whole number of at least 1.");
    k = Math.min(k, this.#about.items);
    const error = this.#start();
    const request = this.#take(4 * CELL);
    [candidates, exclude] = [candidates, exclude].map((one) => (one instanceof Set ? [...one] : one));
    const values = [subject, history, candidates, exclude];
    const items = { ...this.#columns[1], role: "list" };
    this.#put(request, subject, subjectColumn);
    this.#put(request + CELL, history, items);
    const room = this.#needed(1, this.#items + k);
    this.#put(request + 2 * CELL, candidates, items, this.#about.limits[2]);
    this.#put(request + 3 * CELL, exclude, items, this.#about.limits[2]);
    const found = this.#take(4);
    const out = this.#take(k * RESULT);
    const code = call(this.#model, request, k, out, found, this.#take(room), room, error);
    const view = this.#view;
    const part = view.getInt32(error + 8, true);
    this.#check(code, part ? items : subjectColumn, values[part]);
    return Array.from({ length: view.getInt32(found, true) }, (_, place) => {
      const at = out + place * RESULT;
      let item = view.getBigInt64(at + 8, true);
      if (view.getInt32(at, true) === TEXT) item = this.#text(Number(item), view.getUint32(at + 4, true));
      else if (Number.isSafeInteger(Number(item))) item = Number(item);
      return { rank: place + 1, item, score: view.getFloat64(at + 16, true) };
    });
  }

  /** A column's name in a row, where it may have another letter case or spacing. */
  #keyIn(row, column) {
    if (Object.hasOwn(row, column.name)) return column.name;
    return Object.keys(row).find((key) => this.#respelledAs(key) === column);
  }

  #respelledAs(key) {
    if (this.#spellings.size > 10_000) this.#spellings.clear();
    if (!this.#spellings.has(key)) {
      const isExact = this.#columns.some(({ name }) => name === key);
      this.#spellings.set(key, !isExact && this.#columns.find(({ name }) => plain(name) === plain(key)));
    }
    return this.#spellings.get(key);
  }

  #put(at, value, column, mostItems = this.#about.limits[0]) {
    if (typeof value === "string") return this.#putText(at, value, column);
    if (value == null) return this.#putWords(at, MISSING, 0, 0, 0);
    if (typeof value === "number") {
      if (Number.isSafeInteger(value)) {
        return this.#putWords(at, INTEGER, 0, value >>> 0, Math.floor(value / 2 ** 32));
      }
      // Python spells the other fractions in another way.
      const isId = column.role === "categorical" || column.role === "list";
      if (isId && value % 1 && Math.abs(value) >= 1e-4) return this.#putText(at, `${value}`, column);
      this.#putWords(at, NUMBER, 0, 0, 0);
      return this.#view.setFloat64(at + 8, value, true);
    }
    if (typeof value === "bigint" || typeof value === "boolean") {
      return this.#putText(at, `${value}`, column);
    }
    if (value instanceof Date && column.role === "time" && !isNaN(value)) {
      return this.#putText(at, value.toISOString(), column);
    }
    if (!isList(value) || column.role !== "list" || !mostItems) throw refusal(column, value);
    const count = value.length;
    if (count > mostItems) throw refusal(column, value, `has over ${mostItems} items`);
    const items = this.#take(count * CELL);
    for (let item = 0; item < count; item++) this.#put(items + item * CELL, value[item], column, 0);
    this.#items += count;
    this.#putWords(at, LIST, count, items, 0);
  }

  #putText(at, text, column) {
    if (text.length > this.#about.limits[1]) this.#check(PAST_LIMIT, column, text);
    const start = this.#take(text.length);
    const bytes = this.#bytes;
    let size = 0;
    for (let code; size < text.length && (code = text.charCodeAt(size)) < 128; size++) {
      bytes[start + size] = code;
    }
    if (size < text.length) {
      if (/\p{Cs}/u.test(text)) throw refusal(column, text, "is not valid Unicode");
      const encoded = encoder.encode(column.tidied && ACCENT.test(text) ? text.normalize() : text);
      size = encoded.length;
      this.#top = start;
      this.#take(size);
      this.#bytes.set(encoded, start);
    }
    if (column.role === "list") this.#items += Math.min(size, this.#about.limits[0]) + 1;
    this.#putWords(at, NFC_TEXT, size, start, 0);
  }

  #putWords(at, kind, size, low, high) {
    this.#view.setInt32(at, kind, true);
    this.#view.setUint32(at + 4, size, true);
    this.#view.setUint32(at + 8, low, true);
    this.#view.setInt32(at + 12, high, true);
  }

  #text(start, size) {
    return decoder.decode(this.#bytes.subarray(start, start + size));
  }

  /** Frees the memory of the last call, and gives the place for an error. */
  #start() {
    this.#top = this.#free;
    this.#items = 0;
    return this.#take(16);
  }

  #take(size) {
    const start = this.#top;
    this.#top += 8 * Math.ceil(size / 8);
    if (this.#top > this.#bytes.length) {
      const memory = this.#wasm.memory;
      memory.grow(Math.max(Math.ceil((this.#top - memory.buffer.byteLength) / 2 ** 16), 0));
      this.#bytes = new Uint8Array(memory.buffer);
      this.#view = new DataView(memory.buffer);
    }
    return start;
  }

  #isFull() {
    return this.#top - this.#free + this.#about.scratch[2] * this.#items > BLOCK_BYTES;
  }

  /** The scratch memory for this many rows. */
  #needed(rows, items = this.#items) {
    const [fixed, row, item] = this.#about.scratch;
    return fixed + row * rows + item * items;
  }

  #check(code, column, value) {
    if (!code) return;
    if (!column) throw new Error(`The bundle failed with code ${code}.`);
    if (code === UNKNOWN_ITEM) throw refusal(column, value, "is no item of the model");
    const [items, bytes] = this.#about.limits;
    throw refusal(column, value, code === PAST_LIMIT ? `has over ${items} items or ${bytes} bytes` : UNREAD);
  }
}
