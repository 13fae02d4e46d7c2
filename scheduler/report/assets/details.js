// The card that describes one buffer. It lies in a margin of its own, so it covers nothing.
// Where the screen has no room for that, it opens under the chart or the row that it was chosen in.

const MOST_ON_CARD = 6; // Of each list.
const hasMargin = () => getComputedStyle(find("#details")).position === "fixed";

class Details {
  constructor(card, onChange, showInChart) {
    Object.assign(this, { card, onChange, showInChart, buffer: null, kept: null, slot: null, opener: null });
    addEventListener("keydown", (event) => event.key === "Escape" && this.close());
    // Or the card would stay hidden in a section that has been collapsed.
    addEventListener("toggle", ({ target }) => !target.open && target.contains(card) && this.close(), true);
  }

  // Shows a buffer for as long as it is pointed at, and then the kept one again.
  point(buffer) {
    if (hasMargin() && (buffer ?? this.kept) !== this.buffer) this.show(buffer ?? this.kept);
  }

  // The card follows `anchor` in the document, so that Tab reaches its buttons next.
  keep(buffer, anchor) {
    this.slot?.remove();
    Object.assign(this, { kept: buffer, slot: null, opener: anchor.querySelector("[tabindex], button") });
    if (anchor.cells) {
      const cell = element("td", "", this.card);
      cell.colSpan = [...anchor.cells].filter((each) => each.offsetWidth).length;
      this.slot = element("tr", "slot", cell);
    }
    anchor.after(this.slot ?? this.card);
    this.show(buffer);
  }

  close() {
    if (this.card.contains(document.activeElement)) this.opener.focus({ preventScroll: true });
    this.slot?.remove();
    find("main").append(this.card);
    this.kept = this.slot = null;
    this.show(null);
  }

  show(buffer) {
    this.buffer = buffer;
    this.card.hidden = !buffer;
    const buttons = buffer && buffer === this.kept ? [this.buttons()] : [];
    this.card.replaceChildren(...(buffer ? describe(buffer) : []), ...buttons);
    this.onChange();
  }

  buttons() {
    const inChart = this.slot && this.kept.isDrawn ? [button("Show in the chart", this.showInChart)] : [];
    return element(
      "div",
      "buttons",
      ...inChart,
      button("Close", () => this.close()),
    );
  }
}

function describe(buffer) {
  const { values, lastUse, merged, records } = buffer;
  const first = values[0].at;
  const isHeldByLoop = buffer.offset !== null && lastUse !== null && lastUse + 1 < buffer.end;
  const facts = [
    ["kind", KIND_NAMES[buffer.value.kind]],
    ["layer", buffer.value.layer],
    ["line", buffer.value.source],
    ["shape, type", buffer.type],
    ["bytes", `${digits(buffer.nbytes)}${buffer.nbytes >= 1024 ? ` (${size(buffer.nbytes)})` : ""}`],
    ["offset", buffer.offset === null ? "outside the arena" : digits(buffer.offset)],
    ["lifetime", lifetime(buffer) + (isHeldByLoop ? ", to last through every round of a loop" : "")],
    ["first written", first === null ? "before the run" : commandText(first)],
    ["kernel", first !== null && plan.commands[first].kernel],
    ["last used", lastUse !== null && commandText(lastUse)],
  ].filter(([, value]) => value);
  const written = values.filter(({ at }) => at !== null);
  return [
    element("h3", "", swatch(buffer.value.kind), nameCode(buffer.name)),
    element(
      "dl",
      "",
      ...facts.flatMap(([term, value]) => [element("dt", "", term), element("dd", "", value)]),
    ),
    ...cardList("values", "Holds in turn", values.length > 1 ? written : [], describeValue),
    ...cardList("merged", "Merged into it", merged, (each) => [
      nameCode(each.name),
      " ",
      note(placeOf(each)),
    ]),
    ...cardList("records", "What the passes did", records, describeRecord),
  ];
}

function cardList(className, heading, items, partsOf) {
  if (!items.length) return [];
  const entries = (some) => some.map((item) => element("li", "", ...partsOf(item)));
  const list = element("ul", className, ...entries(items.slice(0, MOST_ON_CARD)));
  const more = button(`Show ${digits(items.length - MOST_ON_CARD)} more`, () => {
    list.append(...entries(items.slice(MOST_ON_CARD)));
    retire(more, list);
  });
  return [element("h4", "", heading), list, ...(items.length > MOST_ON_CARD ? [more] : [])];
}

const describeValue = (value) => [
  swatch(value.kind),
  `${KIND_NAMES[value.kind]}, by `,
  code(value.ops.join(" ")),
  " ",
  note(`(command ${value.at}, ${placeOf(value)})`),
];

function describeRecord({ pass, change, source, refusal }) {
  const verdict = refusal ? element("b", "refused", `${pass} refused`) : element("b", "", `${pass} did`);
  return [verdict, " ", code(change), " ", note(source), ...(refusal ? [` because ${refusal}`] : [])];
}
