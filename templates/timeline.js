// The timeline, and the panel that tells about the moment pointed at.

const MOST_RUNNING_LINES = 5;
const LEAST_BAND_HEIGHT = 10;
const AXIS_UNITS = [
  [3600, "h", 14400],
  [60, "min", 600],
  [1, "s", 1],
  [0.001, "ms", 0],
];
const KEY_STEPS = {
  ArrowLeft: -0.005,
  ArrowRight: 0.005,
  PageDown: -0.1,
  PageUp: 0.1,
  Home: -1,
  End: 1,
};

function timeAxis(length_s, width) {
  const [unit_s, unit] = AXIS_UNITS.find(([, , least_s]) => length_s > least_s);
  const rough = length_s / unit_s / Math.max(2, width / 90);
  const step = [1, 2, 5, 10]
    .map((each) => each * 10 ** Math.floor(Math.log10(rough)))
    .find((each) => each >= rough);
  return range(Math.ceil((0.96 * length_s) / unit_s / step)).map((count) =>
    element(
      "span",
      { style: `left:${(100 * count * step * unit_s) / length_s}%` },
      `${Number((count * step).toPrecision(6))} ${unit}`,
    ),
  );
}

/** The lines that the chosen threads were on at a time, those with the most time first. */
function runningAt(time_s, view, process) {
  const { moments, tick_s } = profile.timeline;
  const found = new Map();
  moments.start.forEach((start, at) => {
    if (time_s <= start * tick_s || time_s > (start + moments.length[at]) * tick_s) return;
    const owner = profile.threads[moments.thread[at]]?.process;
    if (
      owner === undefined ||
      (process ?? owner) !== owner ||
      view.threads?.has(moments.thread[at]) === false
    )
      return;
    const [line, frame] = [moments.line[at], stacks.frame[moments.stack[at]]];
    const entry = getOrAdd(found, line < 0 ? ~frame : line, () => ({
      line,
      frame,
      cpu: 0,
      wait: 0,
      owners: new Set(),
    }));
    entry.cpu += moments.cpu[at];
    entry.wait += moments.wait[at];
    entry.owners.add(owner);
  });
  return sorted([...found.values()], (entry) => entry.cpu + entry.wait, true);
}

function runningItem({ line, frame, cpu, wait, owners }) {
  const who = owners.size > 1 ? `${owners.size} processes` : profile.processes[[...owners][0]].name;
  const doing = `${cpu >= wait ? "running" : "waiting"}${profile.processes.length > 1 ? `, ${who}` : ""}`;
  if (line < 0) return element("li", null, frameName(frame), small(doing));
  const callee =
    frames.line[frame] !== line && element("small.callee", null, `in ${frameName(frame)}`);
  return element("li", null, lineLink(line), small(doing), code(linePieces(line)), callee);
}

/** The value of a lane's one series, or the range of its many. */
function laneValue(lane, time_s) {
  const values = lane.series.map((series) => series.at(time_s)).filter((value) => value !== null);
  if (!values.length) return lane.series[0].process === null ? UNKNOWN : "not running";
  const [low, high] = [-1, 1].map((sign) =>
    lane.write(values.reduce((a, b) => (sign * b > sign * a ? b : a))),
  );
  return low === high ? low : `${low} to ${high}`;
}

/** In a lane with a row each, names the roles or hosts whose rows are high enough for it. */
function bandLabels({ series, height }) {
  const bands = series.map(({ process, name }) =>
    process === null
      ? name.slice(0, Math.max(0, name.lastIndexOf("/")))
      : profile.processes[process].role,
  );
  const rowHeight = height / series.length;
  return [...new Set(bands)].map((band) => {
    const [first, last] = [bands.indexOf(band), bands.lastIndexOf(band)];
    const fits = band && (last - first + 1) * rowHeight >= LEAST_BAND_HEIGHT;
    return fits && element("small.top", { style: `top:${first * rowHeight}px` }, band);
  });
}

function startTimeline() {
  const holder = byId("timeline-lanes");
  const length_s =
    Math.max(1, largest(profile.timeline.clocks.map((clock) => clock.at(-1)))) *
    profile.timeline.tick_s;
  const [axis, cursor] = [element("div.axis"), element("div.cursor")];
  let view, lanes;
  let [time_s, isHeld] = [length_s / 2, false];
  holder.setAttribute("aria-valuemax", length_s);

  function laneRow(lane) {
    lane.canvas = element("canvas", { style: `height:${lane.height}px`, "aria-hidden": true });
    lane.output = element("span.value");
    const of =
      lane.of ?? (lane.series.length > 1 ? `${seriesCount(lane.series)}, a line each` : "");
    const top =
      lane.paint === paintHeat
        ? bandLabels(lane)
        : element("small.top", null, lane.write(lane.top));
    const label = element(
      "div.label",
      { title: lane.of },
      element("b", null, lane.title),
      " ",
      lane.output,
      small(of),
    );
    return [label, element("div.plot", null, lane.canvas, top)];
  }

  function paint() {
    const [width, style] = [axis.clientWidth, getComputedStyle(holder)];
    const colours = lanes.map((lane) => style.getPropertyValue(lane.colour));
    lanes.forEach((lane, at) => paintLane(lane, length_s, width, colours[at]));
    fill(axis, timeAxis(length_s, width));
    point(time_s);
  }

  /** `row` is the lane and the series that the pointer is on, in a lane with many rows. */
  function point(newTime_s, row = null) {
    time_s = Math.min(length_s, Math.max(length_s / 1e6, newTime_s));
    cursor.style.left = `${axis.offsetLeft + (axis.clientWidth * time_s) / length_s}px`;
    cursor.classList.toggle("held", isHeld);
    holder.setAttribute("aria-valuenow", time_s.toPrecision(5));
    holder.setAttribute("aria-valuetext", duration(time_s));
    for (const lane of lanes) lane.output.textContent = laneValue(lane, time_s);
    const running = runningAt(time_s, view, row?.series.process);
    const hasMoments = profile.timeline.moments.start.length > 0;
    fill(
      byId("timeline-moment"),
      element("h3", null, `At ${duration(time_s)}`, small(isHeld && "held: click again to let go")),
      row &&
        element(
          "p",
          null,
          `${row.series.name}: ${laneValue({ ...row.lane, series: [row.series] }, time_s)}`,
        ),
      element("ul", null, running.slice(0, MOST_RUNNING_LINES).map(runningItem)),
      hasMoments && !running.length && element("p.note", null, "No line was sampled then."),
    );
  }

  function follow(event) {
    const lane = lanes.find((each) => each.canvas === event.target && each.paint === paintHeat);
    const series = lane?.series[Math.floor((event.offsetY / lane.height) * lane.series.length)];
    const { left, width } = axis.getBoundingClientRect();
    point((length_s * (event.clientX - left)) / width, series ? { lane, series } : null);
  }

  holder.addEventListener("pointermove", (event) => isHeld || follow(event));
  holder.addEventListener("click", (event) => {
    isHeld = !isHeld && event.pointerType !== "touch";
    follow(event);
  });
  holder.addEventListener("keydown", (event) => {
    if (!(event.key in KEY_STEPS)) return;
    event.preventDefault();
    point(time_s + KEY_STEPS[event.key] * length_s);
  });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", paint);
  onWidth(holder, paint);

  function show(newView) {
    view = newView;
    lanes = lanesOf(view);
    fill(holder, lanes.map(laneRow), axis, cursor);
    holder.parentElement.classList.toggle("bare", profile.timeline.moments.start.length === 0);
    paint();
  }

  return { show };
}
