// The timeline's lanes: which there are, and how each is painted.

const MOST_OWN_LANES = 4;
const LANE_HEIGHT = 40;
const LEAST_HEIGHT = 140; // of all lanes together
const HEAT_HEIGHT = 200;
const MOST_PRIVATE_SHARE = 0.9;
const LEAST_MAPPED_BYTES = 32 * 2 ** 20;

/** One reading of one device or process. Each value holds for the slice that ends at its time. */
class Series {
  constructor(name, packed, reading, process = null) {
    const unit = profile.timeline.units[reading];
    this.name = name;
    this.process = process;
    this.ends = profile.timeline.clocks[packed.clock].map(
      (ticks) => ticks * profile.timeline.tick_s,
    );
    this.values = packed[reading].map((value) => value && value * unit);
    const [first, second] = this.ends;
    this.start = process === null || second === undefined ? 0 : Math.max(0, 2 * first - second);
  }

  at(time_s) {
    if (time_s < this.start) return null;
    return this.values[this.ends.findIndex((end_s) => end_s >= time_s)] ?? null;
  }

  forEachSlice(visit) {
    this.values.forEach((value, at) =>
      visit(at ? this.ends[at - 1] : this.start, this.ends[at], value),
    );
  }
}

const seriesCount = (series) =>
  `${series.length} ${series[0].process === null ? "devices" : "processes"}`;

function lanesOf(view) {
  const { devices, processes } = profile.timeline;
  const ofDevices = (reading) =>
    devices.flatMap((packed, at) =>
      packed?.[reading] ? new Series(profile.device_ids[at], packed, reading) : [],
    );
  // Those of one role lie together, so that their rows make a band.
  const byRole = new Map();
  profile.processes.forEach(({ role }, at) => getOrAdd(byRole, role, () => []).push(at));
  const chosen = [...byRole.values()].flat().filter((at) => view.processes?.has(at) ?? true);
  const ofProcesses = (reading) =>
    chosen
      .filter((at) => processes[at]?.[reading])
      .map((at) => new Series(processLabel(at), processes[at], reading, at));
  const lane = (title, series, colour, write, paint, least = 0) => {
    const top = series.reduce((most, each) => Math.max(most, largest(each.values)), least);
    return { title, series, colour, write, paint, top, height: LANE_HEIGHT };
  };
  const loadLanes = (title, series, colour) => {
    if (series.length <= MOST_OWN_LANES) {
      return series.map((each) => ({
        ...lane(title, [each], colour, percent, paintArea, 100),
        of: each.name,
      }));
    }
    const rowHeight = Math.max(1, Math.min(10, Math.floor(HEAT_HEIGHT / series.length)));
    const height = Math.max(LANE_HEIGHT, Math.min(2 * HEAT_HEIGHT, rowHeight * series.length));
    return [
      {
        ...lane(title, series, colour, percent, paintHeat, 100),
        of: `${seriesCount(series)}, a row each`,
        height,
      },
    ];
  };
  const resident = lane("Resident memory", ofProcesses("rss_bytes"), "--system", size, paintLines);
  const own = lane("Private memory", ofProcesses("private_bytes"), "--system", size, paintLines);
  const lanes = [
    ...loadLanes("Busy", ofDevices("utilization_pct"), "--busy"),
    lane("Device memory", ofDevices("memory_bytes"), "--system", size, paintLines),
    lane("Power", ofDevices("power_w"), "--native", power, paintLines),
    ...loadLanes("CPU", ofProcesses("cpu_pct"), "--python"),
    resident,
    // Without mapped files and shared memory, where those are much of the resident memory.
    ...(own.top < MOST_PRIVATE_SHARE * resident.top && resident.top - own.top > LEAST_MAPPED_BYTES
      ? [own]
      : []),
  ].filter((each) => each.series.length > 0);
  for (const each of lanes)
    each.height = Math.max(each.height, Math.floor(LEAST_HEIGHT / lanes.length));
  return lanes;
}

/** An unknown value leaves a gap, and 0 a line along the bottom. */
function trace(context, series, x, y) {
  let isJoined = false;
  context.beginPath();
  series.forEachSlice((start_s, end_s, value) => {
    if (value !== null) {
      if (isJoined) context.lineTo(x(start_s), y(value));
      else context.moveTo(x(start_s), y(value));
      context.lineTo(x(end_s), y(value));
    }
    isJoined = value !== null;
  });
  context.stroke();
}

function paintLines(context, lane, x, y) {
  context.globalAlpha = Math.max(0.3, lane.series.length ** -0.25);
  for (const series of lane.series) trace(context, series, x, y);
}

function paintArea(context, lane, x, y) {
  context.globalAlpha = 0.35;
  lane.series[0].forEachSlice((start_s, end_s, value) => {
    if (value) context.fillRect(x(start_s), y(value), x(end_s) - x(start_s), context.canvas.height);
  });
  paintLines(context, lane, x, y);
}

function paintHeat(context, lane, x) {
  const rowHeight = context.canvas.height / lane.series.length;
  lane.series.forEach((series, row) => {
    series.forEachSlice((start_s, end_s, value) => {
      if (value === null) return;
      context.globalAlpha = 0.08 + 0.92 * Math.min(1, value / 100);
      context.fillRect(
        x(start_s),
        row * rowHeight,
        x(end_s) - x(start_s),
        rowHeight - (rowHeight > 5),
      );
    });
  });
}

/** Measures nothing, since that would lay the page out again after each lane. */
function paintLane(lane, length_s, width, colour) {
  const { canvas } = lane;
  canvas.width = width * devicePixelRatio;
  canvas.height = lane.height * devicePixelRatio;
  const context = canvas.getContext("2d");
  const edge = (context.lineWidth = 1.25 * devicePixelRatio);
  context.lineJoin = "round";
  context.fillStyle = context.strokeStyle = colour;
  const x = (time_s) => Math.round((canvas.width * time_s) / length_s);
  const y = (value) => edge + (canvas.height - 2 * edge) * (1 - value / (lane.top || 1));
  lane.paint(context, lane, x, y);
}
