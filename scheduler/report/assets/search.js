// The search box. It marks the chart, and lists the buffers and the passes' changes that have all its words.

function ownText(buffer) {
  const values = buffer.values.flatMap(({ kind, layer, source, ops }) => [
    KIND_NAMES[kind],
    layer,
    source,
    ...ops,
  ]);
  const merged = buffer.merged.flatMap((each) => [each.name, placeOf(each)]);
  return [buffer.name, buffer.type, size(buffer.nbytes), ...values, ...merged];
}

// The rest of its card. Commands name their operands, so this would match a buffer's neighbours too.
function cardText(buffer) {
  const commands = [buffer.values[0].at, buffer.lastUse]
    .filter((at) => at !== null)
    .map((at) => plan.commands[at]);
  return [...ownText(buffer), digits(buffer.nbytes), lifetime(buffer), ...commands.flatMap(Object.values)];
}

const recordText = ({ pass, change, layer, source, refusal }) => [
  pass,
  refusal ? "refused" : "done",
  change,
  layer,
  source,
  refusal,
];

// Gives a function from words to the items that have them all.
function finder(items, textOf) {
  let texts;
  return (words) => {
    texts ??= items.map((item) => textOf(item).join(" ").toLowerCase());
    return items.filter((_, index) => words.every((word) => texts[index].includes(word)));
  };
}

class Search {
  constructor(box, count, results) {
    Object.assign(this, { box, count, results });
    const buffers = largestFirst(plan.buffers);
    this.byOwnText = finder(buffers, ownText);
    this.byCard = finder(buffers, cardText);
    this.byRecord = finder(plan.records, recordText);
    box.oninput = () => this.update();
    box.addEventListener(
      "keydown",
      (event) => event.key === "Enter" && chart?.step((place, all) => (place + 1) % all),
    );
    addEventListener("keydown", (event) => {
      if (event.key !== "/" || event.target === box || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      box.focus();
    });
  }

  // With `buffers`, it lists just those: the layer "1" is in the text of most others.
  lookFor(text, buffers) {
    this.box.value = text;
    this.update(buffers);
    this.box.focus({ preventScroll: true });
    find("#buffers").scrollIntoView();
  }

  update(chosen) {
    const words = this.box.value.toLowerCase().split(/\s+/).filter(Boolean);
    details.close();
    this.results.replaceChildren();
    this.count.textContent = "";
    if (!words.length) return chart?.mark(null);

    const own = chosen ? largestFirst(chosen) : this.byOwnText(words);
    const records = chosen ? [...new Set(own.flatMap((buffer) => buffer.records))] : this.byRecord(words);
    const buffers = own.length ? own : this.byCard(words);
    chart?.mark(buffers);
    const found = `${counted(buffers.length, "buffer")} (${size(bytesOf(buffers))}) and ${counted(records.length, "change")} match`;
    this.count.textContent = buffers.length || records.length ? found : "Nothing matches.";
    if (buffers.length) this.results.append(bufferTable(buffers, LIFETIME));
    if (records.length) this.results.append(recordTable(records));
  }
}
