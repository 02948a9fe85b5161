// The table of lines. lines.html holds its first rows for a reader without scripts.

function lineText(line) {
  const pieces = (linePieces(line) ?? []).filter((_, at) => at % 3 !== 1);
  const place = `${files[lines.file[line]].path}:${lines.number[line]}`;
  return `${place} ${names[lines.function[line]]} ${pieces.join("")}`;
}

function placeColumn(view) {
  const tags = (line) => [
    !lines.is_user[line] && "library",
    wholeFunctions.has(line) && "whole function",
    !view.threads && lines.runners[line],
  ];
  return {
    heading: "Line",
    style: "text",
    value: lineName,
    cell: (line) =>
      element(
        "td.place",
        null,
        lineLink(line),
        small(names[lines.function[line]]),
        tags(line).map(tag),
        " ",
        code(linePieces(line)),
      ),
  };
}

function hasFigures(view, line) {
  if (view.lines.time[line] > 0) return true;
  if (!view.reaches(line)) return false;
  if (pinnedLines.has(line) || lines.devices[line]?.some((figure) => figure !== null)) return true;
  return EXTRA_FIGURES.some(({ key, least }) => Math.abs(view.lines.columns[key]?.[line]) >= least);
}

function startLines() {
  fill(byId("lines-table")); // or the parts that measure themselves would lay out the HTML's rows
  const table = new SortedTable(byId("lines-table"), byId("lines-search"), "line", {
    textOf: lineText,
    idOf: (line) => `line-${line}`,
    isPinned: (line) => pinnedLines.has(line),
    isKept: (line) => keptLines.has(line),
  });

  function show(view) {
    const figures = view.lines;
    const rows = range(lineCount).filter((line) => hasFigures(view, line));
    const times = timeColumns(new Shares(view, figures), (line) => names[lines.wait_kind[line]]);
    const split = splitColumn(figures);
    const columns = [placeColumn(view), ...times, split];
    const devices = deviceColumns(view);
    const leftOut = ["device_growth_bytes", isCrowded(devices) && "energy_j"];
    table.show(rows, [...columns, ...extraColumns(figures, rows, leftOut), ...devices], split);
  }

  function reveal(line) {
    table.search.value = "";
    table.arrange();
    table.draw(line);
    const row = byId(`line-${line}`);
    if (row) mark(row);
    return row !== null;
  }

  return { show, reveal };
}
