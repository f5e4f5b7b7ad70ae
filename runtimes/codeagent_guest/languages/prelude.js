// What JavaScript code finds beside the language itself. Values cross as JSON, with {"$": [tag, ...]} for the rest.
(python, tooLarge, nullAsNumber, categoryAsText, sortedAsText) => {
  const { Array, Date, Error, Map, Object, Promise, Proxy, Reflect, Set, String, Uint8Array } = globalThis;
  const { parse, stringify, rawJSON } = JSON, { isSafeInteger, isFinite } = Number, { BigInt } = globalThis;
  const withheld = new WeakMap(), orders = [];
  const fail = (name, message) => { throw Object.assign(new Error(message), { name }); };
  const isInexact = (x) => typeof x === "number" && (x > 9007199254740991 || x < -9007199254740991);
  const exact = (x) => (isInexact(x) && isFinite(x) ? fail("RangeError", tooLarge) : x);
  const isWhole = (x) => typeof x === "bigint" || (typeof x === "string" && /^\s*[-+]?\d+\s*$/.test(x));
  const present = (x) => (x === null ? fail("TypeError", nullAsNumber) : x);
  // What is about to be taken for a Number.
  const operand = (x) => (typeof x !== "number" && isWhole(present(x)) && typeof x === "string" && exact(+x), x);
  const TIME = /^(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d)(:\d\d)?(\.\d+)?(Z|[-+]\d\d:\d\d)?)?$/;
  const timeIn = (x) => typeof x === "string" && x[7] === "-" && TIME.exec(x);
  const quantity = (x) => (timeIn(x) ? fail("TypeError", "A time is a text. Pass it to new Date first.") : operand(x));
  // Only whole numbers are held to being exact. A Number that is past 2**53 already came as a float.
  function checked(x, ...operands) {
    operands.forEach(quantity);
    return isInexact(x) && operands.every((each) => +each && isSafeInteger(+each)) ? fail("RangeError", tooLarge) : x;
  }
  // Negative if `a` is the earlier time. NaN unless they are times in two forms, which cannot be compared as texts.
  function timeOrder(a, b) {
    if (typeof a !== "string" || typeof b !== "string") return NaN;
    const areAlike = a.length === b.length && a[10] === b[10] && (a.length < 20 || a.endsWith(b.slice(-6)));
    if (areAlike || !(a = timeIn(a)) || !(b = timeIn(b))) return NaN;
    const areZoned = a[5] && b[5] && a[5] !== b[5];
    let x = `${a[1]}T${a[2] ?? "00:00"}${a[3] ?? ":00"}`, y = `${b[1]}T${b[2] ?? "00:00"}${b[3] ?? ":00"}`;
    if (areZoned) [x, y] = [Date.parse(x + a[5]), Date.parse(y + b[5])];
    return x === y ? (a[4] ?? 0) - (b[4] ?? 0) : x < y ? -1 : 1;
  }
  // 0.1 from a 32-bit column is 0.10000000149 here. pandas and SQL take it to equal a written 0.1, and so does this.
  const rounding = { 16: Math.f16round, 32: Math.fround }, shortFloats = new Map();
  let hasShortFloats = false;  // Callers test it first, since a call for each comparison would slow down tight loops.
  const areOneFloat = (a, b) => shortFloats.get(a)?.(b) === a || shortFloats.get(b)?.(a) === b;
  const areSame = (a, b) => (typeof a !== "number" ? timeOrder(a, b) === 0
    : hasShortFloats && typeof b === "number" && areOneFloat(a, b));
  function comparable(a, b) {
    if (typeof a === "string" ? b instanceof Date : a instanceof Date && typeof b === "string") {
      fail("TypeError", "A text is neither before nor after a Date. Pass it to new Date first.");
    }
    if (typeof a !== "string" || typeof b !== "string") return [a, b].map(quantity);
    for (const order of orders) {
      if (order.has(a) && order.has(b) && order.get(a) < order.get(b) !== a < b) fail("TypeError", categoryAsText);
    }
  }

  const builders = {
    int: BigInt, float: Number, bytes: (items) => Uint8Array.from(items), set: (items) => new Set(items),
    map: (pairs) => new Map(pairs),
    short(numbers, value) {
      for (const [number, bits] of numbers) shortFloats.set(number, rounding[bits]);
      hasShortFloats = true;
      return value;
    },
    table(names, rows, categories) {
      orders.push(...categories.map((labels) => new Map(labels.map((label, at) => [label, at]))));
      // A misspelt column would be undefined, and so match no row.
      const get = (plain, key, row) => (typeof key === "symbol" || key in plain || /^(then|toJSON|\$)$/.test(key)
        ? Reflect.get(plain, key, row) : fail("TypeError", `No column is named ${key}. There are: ${names}.`));
      const strict = new Proxy({}, { get });
      for (const row of rows) Object.setPrototypeOf(row, strict);
      for (const name of names.filter((name) => !(name in rows) && !/^(\d+|then|toJSON|\$)$/.test(name))) {
        const advice = `A table is an array of rows. For a column, call .map((row) => row[${stringify(name)}]).`;
        Object.defineProperty(rows, name, { get: () => fail("TypeError", advice) });
      }
      return rows;
    },
    object(pairs, hidden) { const object = Object.fromEntries(pairs); withheld.set(object, hidden); return object; },
    *iterator(key) { for (let at = 0, item; (item = ask("pull", key, at)).length; at++) yield item[0]; },
  };
  const revive = (_, value) => (value?.$ ? builders[value.$[0]](...value.$.slice(1)) : value);
  const read = (text) => parse(text, text.includes('{"$"') ? revive : undefined);

  function tagged(value, depth = 0) {
    const tag = (...parts) => ({ $: parts }), all = (items) => Array.from(items, (each) => tagged(each, depth + 1));
    if (depth > 100) fail("TypeError", "The value contains itself, or is nested too deeply.");
    if (value == null || typeof value === "string" || typeof value === "boolean") return value ?? null;
    if (typeof value === "number") return isFinite(value) && !isInexact(value) ? value : tag("float", String(value));
    if (typeof value === "bigint") return tag("int", value.toString(16));
    if (value instanceof Date) return tag("date", value.toISOString());
    if (value instanceof Uint8Array) return tag("bytes", all(value));
    if (value instanceof Map) return tag("map", all(value));
    if (Array.isArray(value) || value instanceof Set || ArrayBuffer.isView(value)) return all(value);
    const kind = Object.prototype.toString.call(value).slice(8, -1);
    if (kind !== "Object") return tag("opaque", kind.replaceAll(" ", ""), String(value));
    const pairs = Object.entries(value).map(([key, each]) => [key, tagged(each, depth + 1)]);
    if ("$" in value || withheld.has(value)) return tag("object", pairs, withheld.get(value) ?? []);
    return Object.fromEntries(pairs);
  }

  function ask(...request) {
    const [value, name, message] = read(python(stringify(request)));
    return name ? fail(name, message) : value;
  }

  function readable(_, value) {
    if (typeof value === "bigint") return rawJSON(String(value));
    if (value instanceof Map || value instanceof Set) return Array.from(value);
    const hasJson = isFinite(value) || (/object|string|boolean/.test(typeof value) && !(value instanceof Error));
    return hasJson ? value : String(value);
  }
  function show(value) {
    if (typeof value !== "object" || value instanceof Error) return String(value);
    try { return stringify(value, readable); } catch { return "[an object that contains itself]"; }
  }
  const printer = (isError) => (...values) => void ask("print", values.map(show).join(" ") + "\n", isError);
  const log = printer(false), error = printer(true);

  const guard = (owner, name, apply) => (owner[name] = new Proxy(owner[name], { apply }));
  function checkArguments(owner, name, check) {
    const apply = (f, self, args) => (check(args), Reflect.apply(f, self, args));
    const construct = (f, args, kind) => (check(args), Reflect.construct(f, args, kind));
    const { prototype } = (owner[name] = new Proxy(owner[name], { apply, construct }));
    if (prototype) prototype.constructor = owner[name];
  }
  for (const name of Object.getOwnPropertyNames(Math).filter((name) => typeof Math[name] === "function")) {
    const f = Math[name];
    Math[name] = f.length === 1 ? (x) => f(operand(x)) : (...args) => f(...args.map(operand));
  }
  Object.assign(Math, { pow: (a, b) => $power(a, b), random: () => ask("random") });
  guard(Math, "sumPrecise", (f, _, [[...terms]]) => (terms.every(isSafeInteger) ? exact(f(terms)) : f(terms)));
  checkArguments(globalThis, "Number", ([x]) => isWhole(present(x)) && exact(+String(x)));
  checkArguments(globalThis, "BigInt", ([x]) => exact(x));
  for (const owner of [globalThis, Number]) guard(owner, "isNaN", (f, _, [x]) => x === null || f(x));
  guard(globalThis, "isFinite", (f, _, [x]) => x !== null && f(x));
  checkArguments(globalThis, "Date", (args) => args.forEach(present));
  Number.parseInt = guard(globalThis, "parseInt", (f, _, args) => exact(f(...args)));
  Number.parseFloat = guard(globalThis, "parseFloat", (f, _, [x]) => (isWhole(x) ? exact(f(x)) : f(x)));
  guard(Array.prototype, "forEach", (f, self, [visit, owner]) => f.call(self,
    visit?.[Symbol.toStringTag] === "AsyncFunction" ? (...args) => $watch(visit.apply(owner, args)) : visit, owner));
  const isQuantity = (x) => typeof x === "number" || typeof x === "bigint" || x instanceof Date, { toSorted } = [];
  function isAfter(a, b) {
    if (!Array.isArray(a) || !Array.isArray(b)) return isQuantity(a) && isQuantity(b) && a > b;
    const at = a.findIndex((each, at) => String(each) !== String(b[at]));
    return isAfter(a[at], b[at]);
  }
  for (const name of ["sort", "toSorted"]) {
    guard(Array.prototype, name, (f, self, [compare]) => (
      compare === undefined && toSorted.call(self).some((each, at, all) => isAfter(each, all[at + 1]))
        ? fail("TypeError", sortedAsText) : f.call(self, compare)));
  }
  guard(JSON, "parse", (f, _, [text, reviver]) => f(text, !/\d{16}/.test(text) ? reviver : function (key, value, at) {
    if (isInexact(value) && isWhole(at.source)) value = BigInt(at.source);
    return reviver ? reviver.call(this, key, value, at) : value;
  }));
  // QuickJS would put "Z" before "a". Letters decide first, then accents, and then case.
  const letters = (text) => text.normalize("NFD").toLowerCase(), bare = (text) => letters(text).replace(/\p{M}/gu, "");
  guard(String.prototype, "localeCompare", (f, a, [b]) => (
    f.call(bare(a = String(a)), bare(b = String(b))) || f.call(letters(a), letters(b)) || f.call(b, a)));
  // QuickJS has no locales, and would ignore these methods' arguments.
  for (const { prototype } of [Number, BigInt, Date, String]) {
    for (const name of Object.getOwnPropertyNames(prototype).filter((name) => /locale(?!.*Case)/i.test(name))) {
      guard(prototype, name, (f, self, args) => args.length > (name === "localeCompare" ? 1 : 0)
        ? fail("TypeError", `${name} takes no locale here. Use toFixed or toISOString.`) : f.apply(self, args));
    }
  }

  let outcome, watched, result, isAssigned;
  Object.defineProperty(globalThis, "result", { get: () => result, set(value) { result = value; isAssigned = true; } });
  Object.assign(globalThis, {
    console: { log, info: log, debug: log, table: log, dir: log, warn: error, error }, print: log,
    NoAnswer: class extends Error { name = "NoAnswer"; },
    NeedsClarification: class extends Error { name = "NeedsClarification"; },
    $exact: exact, $operand: operand,
    $is: (a, b) => a === b || areSame(a, b), $equals: (a, b) => a == b || areSame(a, b),
    $remainder(a, b) {  // That of an inexact number would be only rounding error.
      const isPlain = typeof a === "number" && typeof b === "number" && a <= 9007199254740991 && a >= -9007199254740991;
      return isPlain ? a % b : exact(operand(a)) % operand(b);
    },
    $watch(value) { if (value instanceof Promise) watched.push(value); },  // Or its failure would go unseen.
  });
  for (const [name, sign] of Object.entries({ $below: "<", $atMost: "<=", $above: ">", $atLeast: ">=" })) {
    globalThis[name] = eval(`(a, b) => {
      if (typeof a === "number" && typeof b === "number") {
        return hasShortFloats && areOneFloat(a, b) ? 0 ${sign} 0 : a ${sign} b;
      }
      const order = timeOrder(a, b);
      return order === order ? order ${sign} 0 : (comparable(a, b), a ${sign} b); }`);
  }
  const arithmetic = { $add: "+", $subtract: "-", $multiply: "*", $divide: "/", $power: "**" };
  for (const [name, sign] of Object.entries(arithmetic)) {
    globalThis[name] = eval(`(a, b) => { const x = a ${sign} b;
      if (typeof a === "number" && typeof b === "number" && x <= 9007199254740991 && x >= -9007199254740991) return x;
      return typeof x === "number" ? checked(x, a, b) : x; }`);
  }
  for (const name of ["eval", "Function"]) {  // Their arithmetic would not be checked.
    checkArguments(globalThis, name, () => fail("EvalError", `${name} cannot be used here. Write the code out.`));
  }
  const builtIn = new Map(Object.getOwnPropertyNames(globalThis).map((name) => [name, globalThis[name]]));

  async function finish(step, wantsResult, wantsPreview) {
    const last = await step;
    for (const promise of watched) await promise;
    if (isAssigned) result = await result;
    const isAnswer = wantsResult && isAssigned && result !== undefined;
    const preview = wantsPreview && last !== undefined ? show(last) : "";
    return [tagged(isAnswer ? result : wantsPreview ? null : last), isAnswer, preview];
  }

  const actions = {
    define(name, text) { Object.defineProperty(globalThis, name, { value: read(text), writable: true }); },
    offer(path) {
      const names = path.split("."), method = names.pop();
      const inner = (owner, name) => (builtIn.get(name) === owner[name] ? (owner[name] = {}) : owner[name]);
      names.reduce(inner, globalThis)[method] = (...args) => ask("call", path, tagged(args));
    },
    begin() { [outcome, watched, isAssigned] = [undefined, [], false]; },
    follow(step, ...wants) {
      // With no memory for an Error, QuickJS throws null.
      const parts = (e) => e instanceof Error ? [e.name, e.message, e.stack] : [e === null ? e : "Error", show(e), ""];
      finish(step, ...wants).then((done) => (outcome = { done }), (e) => (outcome = { failed: parts(e).map(String) }));
    },
    outcome: () => stringify(outcome ?? null),
    variables: () => stringify(Object.getOwnPropertyNames(globalThis)
      .filter((name) => !Object.is(builtIn.get(name), globalThis[name])).map((name) => [name, show(globalThis[name])])),
  };
  return (action, ...args) => actions[action](...args);
};
