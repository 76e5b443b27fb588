// A leanrec bundle: the types of model.mjs.

/** Give an integer past 2^53 as text or as a BigInt. */
export type Id = string | number | bigint | boolean | null;
/** A list, or its items as text with the separator that training saw. */
export type Ids = readonly Id[] | Id;
export type Numeric = Id;
/** A Date, ISO 8601 text, or a number as training saw them. */
export type Time = Date | string | number | bigint | null;

export interface Row {$row_fields
  [column: string]: unknown;
}

export interface Model {
  /** The columns that it reads. */
  readonly columns: readonly string[];
  /** The name of each output, in the order of a row's predictions. */
  readonly outputs: readonly string[];
  /** Throws an Error that names the column if it cannot read a value. */
  predict(rows: readonly Row[]): $prediction[];
}

export interface Choice {
  /** How many items to give: 10 unless it is set. */
  k?: number;
  candidates?: Ids | Set<Id>;
  exclude?: Ids | Set<Id>;
}

export interface Ranked {
  /** From 1. */
  rank: number;
  item: string | number | bigint;
  score: number;
}

export interface Recommender extends Model {
  /** For a history, oldest first, or else for a user whom the model knows. */
  recommend(request: Choice & { history?: Ids; user?: Id }): Ranked[];
  similar(item: Id, choice?: Choice): Ranked[];
}

/** With no source, it reads the model.wasm beside this file. */
export function load(
  source?: string | URL | Response | BufferSource | WebAssembly.Module,
): Promise<$model_type>;
