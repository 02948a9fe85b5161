// One file's text beside its figures, with the cold stretches folded.

const CONTEXT_ROWS = 2;
const MOST_WARM_LINES = 40;
const LEAST_SHARE_OF_WARMEST = 0.005;
const UNFOLDED_ROWS = 200;

function startSource() {
  const select = byId("source-file");
  const linesOfFile = new Map();
  for (const line of range(lineCount)) {
    if (linePieces(line)) getOrAdd(linesOfFile, lines.file[line], () => []).push(line);
  }
  let view, called, isLowerBound, file, extras, longest_s;
  let opened = new Set(); // the numbers of the rows that the reader has asked for

  function show(newView) {
    view = newView;
    called = view.timeWithCalls(frames.line, lineCount);
    isLowerBound = view.isLowerBound(frames.line, lineCount, true);
    const times = new Map(
      [...linesOfFile].map(([each, own]) => [each, sum(own.map((line) => view.lines.time[line]))]),
    );
    const order = sorted([...times.keys()], (each) => times.get(each), true);
    const options = (isUser) =>
      order
        .filter((each) => lines.is_user[linesOfFile.get(each)[0]] === isUser)
        .map((each) => option(each, `${files[each].name} (${duration(times.get(each))})`));
    const libraries = options(0);
    fill(
      select,
      options(1),
      libraries.length > 0 && element("optgroup", { label: "Libraries" }, libraries),
    );
    open(times.get(file) ? file : Number(select.value));
  }

  function open(newFile, number = null) {
    if (newFile !== file) opened = new Set();
    select.value = file = newFile;
    if (number !== null) addContext(opened, number);
    byId("source-path").textContent = files[file].path;
    draw();
  }

  function addContext(numbers, number) {
    for (let near = number - CONTEXT_ROWS; near <= number + CONTEXT_ROWS; near++) numbers.add(near);
  }

  const withCalls = (line) => Math.max(called[line], view.lines.time[line]);

  function warmLines(own) {
    const byTime = sorted(own, withCalls, true).slice(0, MOST_WARM_LINES);
    const least_s = LEAST_SHARE_OF_WARMEST * longest_s;
    const isNotable = (line) =>
      view.reaches(line) && (pinnedLines.has(line) || extras.some((each) => each.isNotable(line)));
    return [
      ...byTime.filter((line) => withCalls(line) > least_s),
      ...own.filter(isNotable).slice(0, MOST_WARM_LINES),
    ];
  }

  function figureColumns(own) {
    const figures = view.lines;
    const kinds = TIME_KINDS.filter(([key]) => own.some((line) => figures.of(key, line) > 0)).map(
      ([key, kind]) => ({
        heading: kind,
        style: "kind",
        cell: (line) =>
          element(
            "td.kind",
            null,
            figures.of(key, line) > 0 && [
              duration(figures.of(key, line)),
              timeBar(figures, line, longest_s, [[key, kind]]),
            ],
          ),
      }),
    );
    const calls = (line) => called[line] > 1.01 * figures.time[line];
    const calledText = (line) =>
      (isLowerBound(line, called[line]) ? atLeast : duration)(called[line]);
    const total = own.some(calls) && {
      heading: "with calls",
      cell: (line) => element("td.number.faint", null, calls(line) && calledText(line)),
    };
    const devices = deviceColumns(view).filter((column) => own.some(column.has));
    const isBlank = (column, line) =>
      !view.reaches(line) || (column.isNotable ? !column.isNotable(line) : !lines.devices[line]);
    const sparse = (column) => ({
      ...column,
      cell: (line) => (isBlank(column, line) ? element("td") : column.cell(line)),
    });
    return [...kinds, total, ...[...extras, ...devices].map(sparse)].filter(Boolean);
  }

  function textRow(number, line, columns) {
    const cells = columns.map((column) => (line === undefined ? element("td") : column.cell(line)));
    const text = element(
      "td.text",
      null,
      code(files[file].rows[number], true),
      tag(wholeFunctions.has(line) && "whole function"),
    );
    const heat = view.lines.time[line] / longest_s;
    const attributes = {
      id: `source-${number}`,
      style: heat > 0 ? `--heat:${heat.toFixed(2)}` : null,
    };
    return element(
      heat > 0 ? "tr.warm" : "tr",
      attributes,
      element("th", { scope: "row" }, String(number)),
      text,
      cells,
    );
  }

  /** Stands for the rows between two numbers. `hidden` are those whose text the page has. */
  function foldRow(after, before, hidden, lineAt, columns) {
    const time_s = sum(hidden.map((number) => view.lines.time[lineAt.get(number)] ?? 0));
    const text = `${counted(before - after - 1, "line")}${time_s ? `, ${duration(time_s)}` : ""}`;
    const unfold = () => {
      for (const number of hidden.slice(0, UNFOLDED_ROWS)) opened.add(number);
      draw();
      goTo(byId(`source-${hidden[0]}`), "nearest");
    };
    const label = hidden.length
      ? element("button", { click: unfold }, `Show ${text}`)
      : `${text} not in this page`;
    return element("tr.fold", null, element("td", { colspan: columns.length + 2 }, label));
  }

  function draw() {
    const own = linesOfFile.get(file);
    const lineAt = new Map(own.map((line) => [lines.number[line], line]));
    extras = extraColumns(view.lines, own, ["device_growth_bytes", "energy_j"]);
    longest_s = largest(own.map((line) => view.lines.time[line]));
    const columns = figureColumns(own);
    const shown = new Set(opened);
    for (const line of warmLines(own)) addContext(shown, lines.number[line]);
    const rows = [];
    let [last, hidden] = [0, []];
    const addRow = (number) => rows.push(textRow(number, lineAt.get(number), columns));
    const foldUpTo = (next) => {
      if (next - last - 1 === hidden.length && hidden.length <= CONTEXT_ROWS)
        hidden.forEach(addRow);
      else if (next > last + 1) rows.push(foldRow(last, next, hidden, lineAt, columns));
      [last, hidden] = [next, []];
    };
    for (const number of Object.keys(files[file].rows).map(Number)) {
      if (shown.has(number)) {
        foldUpTo(number);
        addRow(number);
      } else hidden.push(number);
    }
    if (hidden.length) foldUpTo(hidden.at(-1) + 1);
    const headings = columns.map((column) =>
      element(`th.${column.style ?? "number"}`, { scope: "col" }, columnHeading(column)),
    );
    const head = element(
      "thead",
      null,
      element("tr", null, element("th", { scope: "col", colspan: 2 }, files[file].name), headings),
    );
    const name = isCrowded(columns) ? "table.listing.crowded" : "table.listing";
    fill(byId("source-table"), element(name, null, head, element("tbody", null, rows)));
  }

  function reveal(line) {
    if (!linePieces(line)) return false;
    open(lines.file[line], lines.number[line]);
    mark(byId(`source-${lines.number[line]}`));
    return true;
  }

  select.addEventListener("change", () => open(Number(select.value)));
  return { show, reveal };
}
