// The cells and columns that the tables of lines, functions and source share.
// A column has a heading, a class, a `value` to sort a row by, and a `cell` to show it.

const RUNNING = profile.running_label;
const LEAST_BYTES = 2 ** 20;
const LEAST_HELPER_SHARE = 0.2;
const MOST_SHARED_ENERGY = 0.02; // of a row's own, for that to stand for all of it

// Each is shown only where some row has at least `least` of it.
const EXTRA_FIGURES = [
  { key: "await_s", heading: "Awaited", write: duration, least: 0.005 },
  { key: "loop_blocked_s", heading: "Blocks loop", write: duration, least: 0.005 },
  {
    key: "memory_at_peak_bytes",
    heading: "Memory",
    remark: "at peak",
    write: size,
    least: LEAST_BYTES,
    isUnknown: (figures, row) => figures.of("unknown_peaks", row) > 0,
  },
  {
    key: "memory_growth_bytes",
    heading: "Memory",
    remark: "growth",
    write: sizeChange,
    least: LEAST_BYTES,
  },
  {
    key: "mapped_growth_bytes",
    heading: "Mapped",
    remark: "growth",
    write: sizeChange,
    least: LEAST_BYTES,
  },
  {
    key: "device_growth_bytes",
    heading: "Device",
    remark: "growth",
    write: sizeChange,
    least: LEAST_BYTES,
  },
  { key: "kernel_s", heading: "Kernels", remark: "launched", write: duration, least: 1e-6 },
  {
    key: "energy_j",
    heading: "Energy",
    write: energy,
    least: 1e-3,
    // An unresolved line's energy was shared out by time, so only its group has a figure.
    isUnknown: (figures, row) =>
      figures.of("shared_energy_j", row) > MOST_SHARED_ENERGY * figures.of("energy_j", row),
  },
];

function code(pieces, keepsIndent = false) {
  const parts = pieces ? [keepsIndent ? pieces[0] : pieces[0].trimStart()] : [];
  for (let at = 1; at < pieces?.length; at += 3) {
    parts.push(element(`span.${pieces[at]}`, null, pieces[at + 1]), pieces[at + 2]);
  }
  return element("code", null, parts);
}

function lineLink(line, text = lineName(line)) {
  const attributes = {
    href: `#line-${line}`,
    "data-line": line,
    title: files[lines.file[line]].path,
  };
  return element("a.location", attributes, text);
}

const tag = (text) => text && [" ", element("span.tag", null, text)];

function timeCell(label, time_s, ...remarks) {
  const attributes = { "data-label": label };
  if (!time_s) return element("td.number.faint", attributes, duration(time_s));
  return element("td.number", attributes, element("b", null, duration(time_s)), remarks.map(small));
}

function timeBar(figures, row, longest_s, kinds = TIME_KINDS) {
  const parts = kinds.map(([key, kind]) => {
    const part_s = figures.of(key, row);
    const style = `width:${((100 * part_s) / longest_s).toFixed(2)}%`;
    return (
      part_s > 0 &&
      element(`span.${kind.toLowerCase()}`, { style, title: `${kind} ${duration(part_s)}` })
    );
  });
  return element("div.bar", null, parts);
}

function splitColumn(figures) {
  const longest_s = largest(figures.time);
  const shares = (row) =>
    CPU_KINDS.filter(([key]) => figures.of(key, row) > 0).map(([key, kind], place) => [
      place > 0 && " ",
      element("span", null, `${kind} ${percent((100 * figures.of(key, row)) / figures.cpu[row])}`),
    ]);
  return {
    heading: "Time",
    remark: "and its split",
    style: "split",
    value: (row) => figures.time[row],
    cell: (row) =>
      element(
        "td.split",
        null,
        timeBar(figures, row, longest_s),
        element("small", null, shares(row)),
      ),
  };
}

function helperRemark(figures, row) {
  const helper_s = figures.of("helper_s", row);
  const isMuch = helper_s > LEAST_HELPER_SHARE * figures.cpu[row];
  return isMuch && `${seconds(helper_s)} of it on other, native threads`;
}

/** The columns of CPU time and waiting that are not empty. */
function timeColumns(shares, waitKind = () => "") {
  const { figures } = shares;
  const wait = (row) => figures.of("wait_s", row);
  const cpuColumn = {
    heading: RUNNING,
    remark: shares.runningHeading,
    value: (row) => figures.cpu[row],
    cell: (row) =>
      timeCell(RUNNING, figures.cpu[row], shares.running(row), helperRemark(figures, row)),
  };
  const waitColumn = {
    heading: "Wait",
    remark: WALL_HEADING,
    value: wait,
    cell: (row) => timeCell("Wait", wait(row), waitKind(row), shares.waiting(row)),
  };
  return [
    figures.cpu.some(Boolean) && cpuColumn,
    figures.columns.wait_s?.some(Boolean) && waitColumn,
  ];
}

/** `leftOut` are the keys for which a table has no room. */
function extraColumns(figures, rows, leftOut = []) {
  const isUsed = ({ key, least }) =>
    !leftOut.includes(key) &&
    figures.columns[key] &&
    rows.some((row) => Math.abs(figures.columns[key][row]) >= least);
  return EXTRA_FIGURES.filter(isUsed).map(({ key, heading, remark, write, least, isUnknown }) => ({
    heading,
    remark,
    value: (row) => (isUnknown?.(figures, row) ? null : figures.of(key, row)),
    isNotable: (row) => Math.abs(figures.of(key, row)) >= least,
    cell(row) {
      const value = figures.of(key, row);
      const count = key === "kernel_s" && figures.of("kernel_count", row);
      const label = { "data-label": columnLabel({ heading, remark }) };
      if (isUnknown?.(figures, row)) return element("td.number.faint", label, UNKNOWN);
      const name = Math.abs(value) >= least ? "td.number" : "td.number.faint";
      return element(name, label, value !== null && write(value), count && small(grouped(count)));
    },
  }));
}

function deviceFigure(line, device) {
  const packed = lines.devices[line]?.[device] ?? null;
  if (packed === null) return null;
  const [hundredths, isResolved, remark] = Array.isArray(packed) ? packed : [packed, 0, ""];
  return { id: profile.device_columns[device], pct: hundredths / 100, isResolved, remark };
}

function deviceCell(heading, figure) {
  const attributes = { "data-label": heading };
  if (!figure) return element("td.device.faint", attributes, UNKNOWN);
  const { id, pct, isResolved, remark } = figure;
  const text = (isResolved ? "" : "~") + percent(pct);
  const pie = element(isResolved ? "span.pie" : "span.pie.unresolved", {
    "data-pct": pct,
    style: `--pct:${pct}`,
    role: "img",
    title: `${id}: ${text} busy ${isResolved ? "during" : "around"} this line`,
  });
  return element(
    "td.device",
    attributes,
    pie,
    element("span", null, text),
    small(remark),
    small(id !== heading && id),
  );
}

function deviceColumns(view) {
  const column = (heading, figureOf) => ({
    heading,
    style: "device",
    has: (line) => figureOf(line) !== null,
    // The average around a line says nothing of its place among the others.
    value: (line) => (figureOf(line)?.isResolved ? figureOf(line).pct : null),
    cell: (line) => deviceCell(heading, figureOf(line)),
  });
  if (view.deviceColumns) {
    return view.deviceColumns.map((device) =>
      column(profile.device_columns[device], (line) => deviceFigure(line, device)),
    );
  }
  const extreme = (sign) => (line) =>
    (lines.devices[line] ?? []).reduce((best, _, device) => {
      const figure = deviceFigure(line, device);
      return figure && (!best || sign * figure.pct > sign * best.pct) ? figure : best;
    }, null);
  return [column("least busy", extreme(-1)), column("most busy", extreme(1))];
}

/** A long id may break after its host and its vendor. */
const breakable = (text) =>
  text.split(/(?<=[/:])/).map((part, place) => [place > 0 && element("wbr"), part]);
const columnLabel = ({ heading, remark }) => (remark ? `${heading} ${remark}` : heading);
const columnHeading = (column) => [breakable(column.heading), small(column.remark)].flat(2);
const isCrowded = (columns) => columns.filter((column) => column.style === "device").length > 4;
