// The answers at the top of the page: where the memory goes, and what the budget cost.

const LEAST_LISTED_SHARE = 1 / 1000; // A smaller kind of memory gets no row of its own.

const addedShare = ({ operations, operations_without }) => operations / Math.max(operations_without, 1);
// Every loop is counted in full. But the loops between checkpoints differ in length, and end by an exit.
const costQualifier = plan.loops.some(({ exits }) => exits.length) ? "up to " : "";

function fillSummary() {
  const without = plan.disabled.length ? `, without ${plan.disabled.join(", ")}` : "";
  const compiled = `Compiled for ${plan.device}${plan.optimize ? without : ", with optimize=False"}.`;
  const fixed = `${size(plan.total - plan.arena)} is state, constants and outputs, which no budget can lower.`;
  const arena = `${size(plan.arena)} is the arena, the one block that holds all temporaries and kernel workspace.`;
  find("#summary").append(`${compiled} Of its ${size(plan.total)}, ${fixed} The other ${arena}`);
}

function fillFigures() {
  const { budget, total, arena, asWritten } = plan;
  const figures = [
    ["All memory", total, "the arena, state, constants and outputs"],
    ["Arena", arena, `${size(asWritten)} is live at the peak of the program as written`],
  ];
  if (budget) {
    figures.push([
      "Budget",
      budget.budget,
      `${size(budget.total_without)} is what the plan takes without it`,
    ]);
    const cost = budget.operations ? costQualifier + percent(addedShare(budget)) : "no";
    figures.push(["Cost of the budget", `${cost} more`, "arithmetic in each run"]);
  }
  for (const [term, amount, remark] of figures) {
    const isBytes = typeof amount === "number";
    const value = element("dd", "", isBytes ? size(amount) : amount);
    if (isBytes) value.title = `${digits(amount)} bytes`;
    find("#figures").append(element("div", "", element("dt", "", term), value, element("dd", "", remark)));
  }
}

function fillParts() {
  const bar = element("div", "bar", ...plan.parts.map(({ kind }) => swatch(kind)));
  plan.parts.forEach(({ nbytes }, index) => (bar.children[index].style.flexGrow = nbytes / plan.total));
  bar.ariaHidden = "true";
  const columns = [
    ["At the peak", "wide", ({ kind, title }) => element("span", "", swatch(kind), title)],
    [
      "Size",
      "number",
      ({ nbytes }) => Object.assign(element("span", "", size(nbytes)), { title: `${digits(nbytes)} bytes` }),
    ],
    SHARE,
    ["What it is", "optional", (part) => note(part.note)],
  ];
  const isListed = ({ nbytes }) => nbytes >= LEAST_LISTED_SHARE * plan.total;
  const small = plan.parts.filter((part) => !isListed(part));
  const rest = small.map(({ title, nbytes }) => `${title.toLowerCase()} ${size(nbytes)}`).join(", ");
  const inputs = bytesOf(plan.buffers.filter(({ role }) => role === "input"));
  const remarks = [
    rest && `The rest: ${rest}. `,
    inputs ? `The caller's inputs, ${size(inputs)}, are not counted.` : "",
  ];
  if (plan.total) find("#parts").append(bar, table(plan.parts.filter(isListed), columns));
  find("#parts").append(paragraph(note(...remarks)));
}

function fillBudget() {
  const [section, { budget }] = [find("#budget"), plan];
  section.hidden = !budget;
  if (!budget) return;
  const saved = budget.total_without - plan.total;
  if (saved <= 0)
    return section.append(paragraph(`Nothing: the plan fits in ${size(budget.budget)} as it is.`));
  const measures = plan.records.filter(
    ({ pass, refusal }) => !refusal && ["recompute", "chunk"].includes(pass),
  );
  const [recomputed, others] = [
    measures.filter((each) => each.figures),
    measures.filter((each) => !each.figures),
  ];
  const cost = budget.operations
    ? `A run does ${costQualifier}${rounded(budget.operations)} more arithmetic operations than the ${rounded(budget.operations_without)} that it would do without it. That is a count, not a time.`
    : "It adds no arithmetic.";
  const repeats = recomputed.length ? `, and ${counted(recomputed.length, "value")} must be recomputed` : "";
  section.append(paragraph(`The budget saves ${size(saved)}${repeats}. ${cost}`));
  if (recomputed.length) section.append(recomputedTable(recomputed));
  const lead = `These changes ${recomputed.length ? "also " : ""}lower the peak.`;
  if (others.length) section.append(paragraph(lead), recordTable(others));
}
