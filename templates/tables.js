// Sorting, searching and showing more rows, for tables made here and for those in the HTML.

const FIRST_ROWS = 12;
const MORE_ROWS = 100;
const MOST_PINNED_ROWS = 40;
const textOrder = new Intl.Collator("en", { numeric: true }).compare;

/** Unknown values come last in either direction. */
function sorted(rows, valueOf, isDescending) {
  const keyed = rows.map((row) => [valueOf(row), row]);
  keyed.sort(([a], [b]) => {
    if (a === null || b === null) return (a === null) - (b === null);
    return (typeof a === "string" ? textOrder(a, b) : a - b) * (isDescending ? -1 : 1);
  });
  return keyed.map(([, row]) => row);
}

const sortState = (isDescending) => (isDescending ? "descending" : "ascending");
const columnKey = (column) =>
  `${column.heading} ${column.remark?.startsWith("of ") ? "" : column.remark}`;

/** `rows` are numbers. However far down they are, some pinned rows and all kept ones are shown. */
class SortedTable {
  constructor(holder, search, noun, options) {
    const { textOf, idOf = () => null, isPinned = () => false, isKept = () => false } = options;
    Object.assign(this, { holder, search, noun, textOf, idOf, isPinned, isKept });
    this.count = FIRST_ROWS;
    this.order = null;
    search.addEventListener("input", () => this.arrange());
  }

  show(rows, columns, usualColumn) {
    Object.assign(this, { rows, columns: columns.filter(Boolean), usualColumn });
    this.arrange();
  }

  arrange() {
    const words = this.search.value.trim().toLowerCase();
    const found = words
      ? this.rows.filter((row) => this.textOf(row).toLowerCase().includes(words))
      : this.rows;
    const chosen = this.columns.find((column) => columnKey(column) === this.order?.key);
    this.sortedBy = chosen ?? this.usualColumn;
    this.isDescending = chosen ? this.order.isDescending : true;
    this.arranged = sorted(found, this.sortedBy.value, this.isDescending);
    this.draw();
  }

  sortBy(column) {
    const isDescending = column === this.sortedBy ? !this.isDescending : column.style !== "text";
    this.order = { key: columnKey(column), isDescending };
    this.arrange();
    this.holder.querySelector("[aria-sort] button").focus();
  }

  draw(wanted = null) {
    const { arranged, columns, count } = this;
    const pinned = arranged
      .slice(count)
      .filter(this.isPinned)
      .filter((row, place) => place < MOST_PINNED_ROWS || this.isKept(row));
    const shown = [...arranged.slice(0, count), ...pinned];
    if (wanted !== null && !shown.includes(wanted) && arranged.includes(wanted)) shown.push(wanted);
    const headings = columns.map((column) =>
      element(
        `th.${column.style ?? "number"}`,
        {
          scope: "col",
          "aria-sort": column === this.sortedBy ? sortState(this.isDescending) : null,
        },
        element(
          "button",
          { click: () => this.sortBy(column), "aria-label": columnLabel(column) },
          columnHeading(column),
        ),
      ),
    );
    const rows = shown.map((row) =>
      element(
        "tr",
        { id: this.idOf(row) },
        columns.map((column) => column.cell(row)),
      ),
    );
    const table = element(
      isCrowded(columns) ? "table.lines.crowded" : "table.lines",
      null,
      element("thead", null, element("tr", null, headings)),
      element("tbody", null, rows),
    );
    fill(this.holder, element("div.scroller", null, table), this.footer(shown.length));
  }

  footer(shownCount) {
    const total = this.arranged.length;
    if (!total) return element("p.note.more", null, `No ${this.noun} matches.`);
    const showMore = () => {
      const next = this.count;
      this.count += MORE_ROWS;
      this.draw();
      goTo(this.holder.querySelector("tbody").rows[next], "nearest");
    };
    const button = element("button", { click: showMore }, "Show more");
    return (
      shownCount < total &&
      element("p.note.more", null, button, ` ${shownCount} of ${counted(total, this.noun)}`)
    );
  }
}

/** Hides the items of a table or list beyond its `data-first`, until a button is pressed. */
function shorten(list) {
  const items = () => [...(list.tBodies?.[0] ?? list).children];
  let first = Number(list.dataset.first);
  if (items().length <= first + 1) return;
  const apply = () => items().forEach((item, place) => (item.hidden = place >= first));
  const showAll = () => {
    const next = items()[first];
    first = Infinity;
    apply();
    footer.remove();
    goTo(next, "nearest");
  };
  const footer = element(
    "p.more",
    null,
    element("button", { click: showAll }, `Show all ${items().length}`),
  );
  (list.closest(".scroller") ?? list).after(footer);
  list.addEventListener("sorted", apply);
  apply();
}

function makeSortable(table) {
  const headings = [...table.tHead.rows[0].cells];
  const valueOf = ({ dataset: { value }, textContent }) =>
    value === undefined ? textContent.trim() : value === "" ? null : Number(value);
  headings.forEach((heading, place) => {
    const sort = () => {
      const state = heading.getAttribute("aria-sort");
      const isDescending = state ? state === "ascending" : heading.matches(".number, .device");
      for (const each of headings) each.removeAttribute("aria-sort");
      heading.setAttribute("aria-sort", sortState(isDescending));
      fill(
        table.tBodies[0],
        sorted([...table.tBodies[0].rows], (row) => valueOf(row.cells[place]), isDescending),
      );
      table.dispatchEvent(new Event("sorted"));
    };
    heading.append(element("button", { click: sort }, [...heading.childNodes]));
  });
}
