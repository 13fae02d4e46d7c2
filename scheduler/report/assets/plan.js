// The plan's contents, with what the other scripts need to know of each buffer.

// What one buffer of each kind is called. A kind is also the name of its colour.
const KIND_NAMES = {
  state: "state",
  optimizer: "optimizer state",
  constant: "constant",
  output: "output",
  input: "input",
  forward: "forward value",
  recomputed: "recomputed value",
  backward: "gradient",
  update: "value of the update",
  workspace: "kernel workspace",
};

const plan = JSON.parse(find("#plan").textContent);
const bytesOf = (items) => items.reduce((sum, item) => sum + item.nbytes, 0);
const largestFirst = (items) => [...items].sort((a, b) => b.nbytes - a.nbytes);
const refusalsFirst = (records) => [...records].sort((a, b) => !a.refusal - !b.refusal);

function grouped(items, keysOf) {
  const groups = new Map();
  for (const item of items) {
    for (const key of new Set(keysOf(item))) {
      if (!groups.has(key)) groups.set(key, []);
      groups.get(key).push(item);
    }
  }
  return groups;
}

// The parts of a buffer's life in which it holds one kind of value.
function stretchesOf({ name, start, end, values }) {
  const firsts = values.filter((value, index) => value.kind !== values[index - 1]?.kind);
  return firsts.map(({ at, kind, layer }, index) => ({
    start: index ? at : start,
    end: firsts[index + 1]?.at ?? end,
    kind,
    label: index ? layer : name,
  }));
}

const recordsByName = grouped(refusalsFirst(plan.records), (record) => record.buffers ?? []);
for (const buffer of plan.buffers) {
  const names = [buffer, ...buffer.merged].map(({ name }) => name);
  buffer.records = refusalsFirst(new Set(names.flatMap((name) => recordsByName.get(name) ?? [])));
  buffer.isRefused = buffer.records.some((record) => record.refusal);
  buffer.isDrawn = buffer.offset !== null && buffer.nbytes > 0;
  buffer.value = buffer.values[buffer.shown]; // The one that it holds at the peak, or else its first.
  buffer.stretches = stretchesOf(buffer);
}
const drawn = plan.buffers
  .filter((each) => each.isDrawn)
  .sort((a, b) => a.start - b.start || a.offset - b.offset);
