// The table of functions: the sums of their lines, and the time of all that they call.

function startFunctions() {
  const numbers = new Map();
  const firstLines = [];
  const functionOfLine = range(lineCount).map((line) => {
    const key = lines.function[line] * files.length + lines.file[line];
    const number = getOrAdd(numbers, key, () => firstLines.push(line) - 1);
    if (lines.number[line] < lines.number[firstLines[number]]) firstLines[number] = line;
    return number;
  });
  const functionName = (line) =>
    isOperatorLine(line) ? lineName(line) : names[lines.function[line]] || "<module>";
  const byName = new Map(
    firstLines.map((line, row) => [`${lines.file[line]} ${functionName(line)}`, row]),
  );
  // A library's frame is a line of the table only where some time is charged to it.
  const functionOfFrame = frames.line.map((line, frame) =>
    line >= 0
      ? functionOfLine[line]
      : (byName.get(`${frames.file[frame]} ${frameFunction(frame)}`) ?? -1),
  );
  const nameOf = (row) => functionName(firstLines[row]);
  const fileOf = (row) => files[lines.file[firstLines[row]]];
  const table = new SortedTable(byId("functions-table"), byId("functions-search"), "function", {
    textOf: (row) => `${fileOf(row).path} ${nameOf(row)}`,
  });

  function nameCell(row) {
    const line = firstLines[row];
    const label = [
      lineLink(line, nameOf(row)),
      small(!isOperatorLine(line) && fileOf(row).name),
      tag(!lines.is_user[line] && "library"),
    ];
    return element("td.place", null, label);
  }

  function show(view) {
    const groups = functionOfLine.map((number, line) => (view.reaches(line) ? number : -1));
    const figures = view.lines.groupedBy(groups, firstLines.length);
    const called = view.timeWithCalls(functionOfFrame, firstLines.length);
    const withCalls = (row) => Math.max(called[row], figures.time[row]);
    const isLowerBound = view.isLowerBound(functionOfFrame, firstLines.length, false);
    const extras = extraColumns(figures, range(firstLines.length));
    const rows = range(firstLines.length).filter(
      (row) => withCalls(row) > 0 || extras.some((each) => each.isNotable(row)),
    );
    const split = splitColumn(figures);
    const name = { heading: "Function", style: "text", value: nameOf, cell: nameCell };
    const total = costs.stack.length > 0 && {
      heading: "With calls",
      value: withCalls,
      cell: (row) =>
        isLowerBound(row, withCalls(row))
          ? element("td.number", { "data-label": "With calls" }, atLeast(withCalls(row)))
          : timeCell("With calls", withCalls(row)),
    };
    const times = timeColumns(new Shares(view, figures, (line) => functionOfLine[line]));
    table.show(rows, [name, ...times, split, total, ...extras], split);
  }

  return { show };
}
