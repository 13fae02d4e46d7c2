// A table that shows its first rows, and more on request.

const FIRST_ROWS = 10;
const MORE_ROWS = 200;

// Each column is [heading, class, item => cell].
function table(items, columns, prepareRow = () => {}) {
  const headings = columns.map(([heading, className]) => element("th", className, heading));
  const [body, more] = [element("tbody", ""), button("", () => add(MORE_ROWS))];
  let shown = 0;

  function add(count) {
    const rows = items.slice(shown, (shown += count)).map((item) => {
      const row = element(
        "tr",
        "",
        ...columns.map(([, className, cell]) => element("td", className, cell(item))),
      );
      prepareRow(row, item);
      return row;
    });
    body.append(...rows);
    const left = items.length - shown;
    more.textContent = `Show ${left > MORE_ROWS ? `${MORE_ROWS} of ` : ""}${digits(left)} more`;
    if (left <= 0) retire(more, rows[0]);
  }

  add(FIRST_ROWS);
  const head = element("thead", "", element("tr", "", ...headings));
  return element("div", "table", element("table", "", head, body), more);
}
