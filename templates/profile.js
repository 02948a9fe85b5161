// The profile in columns (scaleprof/_page/data.py), and its sums over the chosen threads.

const profile = JSON.parse(byId("profile-data").textContent);
const { lines, frames, stacks, costs, files, names } = profile;
const lineCount = lines.file.length;
const pinnedLines = new Set(lines.pinned);
const keptLines = new Set(lines.kept);
const wholeFunctions = new Set(lines.whole_functions);

const CPU_KINDS = [
  ["python_s", "Python"],
  ["native_s", "native"],
  ["system_s", "system"],
];
const TIME_KINDS = [...CPU_KINDS, ["wait_s", "wait"]];

for (const columns of [lines.figures, lines.totals, costs.figures]) {
  for (const [key, values] of Object.entries(columns)) {
    if (/_[sj]$/.test(key)) columns[key] = values.map((value) => value && value / 1e6);
  }
}

const duration = profile.from_trace ? fineSeconds : seconds;
// A trace's operators have no source: their file is "<NAME>", and their line is 0.
const isOperator = (file, number) => number === 0 && files[file].name.startsWith("<");
const standIns = new Set(Object.values(profile.stand_ins));
const isStandIn = (file) => standIns.has(files[file].path);

function placeName(file, number) {
  const { name } = files[file];
  if (isStandIn(file)) return name;
  return isOperator(file, number) ? name.slice(1, -1) : `${name}:${number}`;
}

const lineName = (line) => placeName(lines.file[line], lines.number[line]);
const linePieces = (line) => files[lines.file[line]].rows[lines.number[line]];
const frameFunction = (frame) => names[frames.function[frame]];
const framePlace = (frame) =>
  isOperator(frames.file[frame], frames.number[frame]) || isStandIn(frames.file[frame])
    ? ""
    : placeName(frames.file[frame], frames.number[frame]);
const frameName = (frame) => `${frameFunction(frame)} ${framePlace(frame)}`.trim();
const isOperatorLine = (line) => isOperator(lines.file[line], lines.number[line]);

/** Columns of figures, with a row for each line, function or stack cost. */
class Figures {
  constructor(columns, count) {
    this.columns = columns;
    this.count = count;
    this.cpu = this.added(CPU_KINDS.map(([key]) => key));
    this.time = this.added(TIME_KINDS.map(([key]) => key));
  }

  /** A time that is not there is 0; any other figure is null. */
  of(key, row) {
    return this.columns[key]?.[row] ?? (TIME_KINDS.some(([kind]) => kind === key) ? 0 : null);
  }

  added(keys) {
    const totals = new Float64Array(this.count);
    for (const values of keys.map((key) => this.columns[key]).filter(Boolean)) {
      for (let row = 0; row < this.count; row++) totals[row] += values[row];
    }
    return totals;
  }

  /** Summed into `count` groups. A row whose group is -1 is left out. */
  groupedBy(groupOf, count) {
    const columns = {};
    for (const [key, values] of Object.entries(this.columns)) {
      const totals = (columns[key] = new Array(count).fill(null));
      values.forEach((value, row) => {
        if (value !== null && groupOf[row] >= 0) totals[groupOf[row]] += value;
      });
    }
    return new Figures(columns, count);
  }
}

const costFigures = new Figures(costs.figures, costs.stack.length);

/** What the filter has chosen. `threads` is a set of their indexes, or null for the whole job. */
class View {
  constructor(threads, processes) {
    this.threads = threads;
    this.processes = processes;
    this.lines = new Figures(lines.figures, lineCount);
    if (threads) {
      const charged = costs.line.map((line, cost) => (this.has(cost) ? line : -1));
      this.lines = costFigures.groupedBy(charged, lineCount);
    }
    this.cpu_s = threads ? this.chosenCpu() : profile.cpu_s;
    // These figures, such as the devices', belong to a line, whichever thread ran it.
    Object.assign((this.lines.columns = { ...this.lines.columns }), lines.totals);
    this.reached = threads && new Set(costs.line.filter((_, cost) => this.has(cost)));
  }

  /** As for `--process`. What no sample explains is known of whole processes only. */
  chosenCpu() {
    const onLines_s = sum(this.lines.added(["import_cpu_s"])) + sum(this.lines.cpu);
    const chosen = this.processes ?? new Set(profile.processes.keys());
    const isWhole = profile.threads.every(
      ({ process }, thread) => !chosen.has(process) || this.threads.has(thread),
    );
    const whole_s = sum([...chosen].map((process) => profile.processes[process].cpu_s ?? 0));
    return isWhole ? Math.max(whole_s, onLines_s) : onLines_s;
  }

  has(cost) {
    return !this.threads || this.threads.has(costs.thread[cost]);
  }

  reaches(line) {
    return !this.reached || this.reached.has(line);
  }

  /** For each group of frames, the time of the stacks that pass through it, once each. */
  timeWithCalls(groupOfFrame, count, counts = () => true) {
    const below = new Float64Array(stacks.frame.length);
    costs.stack.forEach((stack, cost) => {
      if (this.has(cost) && counts(stack)) below[stack] += costFigures.time[cost];
    });
    for (let stack = below.length - 1; stack >= 0; stack--) {
      if (stacks.caller[stack] >= 0) below[stacks.caller[stack]] += below[stack];
    }
    const totals = new Float64Array(count);
    const open = new Int32Array(count); // how often each group is on the way to this stack
    for (const step of stackTour()) {
      const group = groupOfFrame[stacks.frame[step < 0 ? ~step : step]];
      if (group < 0) continue;
      if (step < 0) open[group]--;
      else if (open[group]++ === 0) totals[group] += below[step];
    }
    return totals;
  }

  /** For each group, the time of the stacks that lack it and have folded frames of these kinds. */
  timeFoldedAway(groupOfFrame, count, kinds) {
    const isFold = frames.file.map((file) => kinds.includes(files[file].path));
    if (!isFold.includes(true)) return new Float64Array(count);
    const isFolded = [];
    stacks.frame.forEach((frame, at) => isFolded.push(isFold[frame] || isFolded[stacks.caller[at]]));
    const counts = (stack) => isFolded[stack];
    const [all_s] = this.timeWithCalls(new Int32Array(isFold.length), 1, counts);
    return this.timeWithCalls(groupOfFrame, count, counts).map((shown_s) => all_s - shown_s);
  }

  /**
   * Whether a line's or a function's time with calls may be over 1% more than its stacks show.
   * Recursion hides lines of a function, but never the function.
   */
  isLowerBound(groupOfFrame, count, areLines) {
    const { brief, recursive, rare, generated } = profile.stand_ins;
    const anywhere = [rare, profile.truncated, ...(areLines ? [recursive] : [])];
    const [own, library] = [anywhere, [...anywhere, brief, generated]].map((kinds) =>
      this.timeFoldedAway(groupOfFrame, count, kinds),
    );
    const mayBeHidden = new Float64Array(count);
    groupOfFrame.forEach((group, frame) => {
      if (group >= 0) mayBeHidden[group] = (frames.is_user[frame] ? own : library)[group];
    });
    return (group, shown_s) => mayBeHidden[group] > 0.01 * shown_s;
  }
}

const LOWER_BOUND = "At least this much: some of its calls may be among the folded frames.";
const atLeast = (time_s) => element("span", { title: LOWER_BOUND }, `\u2265\u00a0${duration(time_s)}`);

let tour = null;

/** The stacks depth first: each as its index on the way in, and as ~index on the way out. */
function stackTour() {
  if (tour) return tour;
  const firstCallee = new Int32Array(stacks.frame.length).fill(-1);
  const nextCallee = new Int32Array(stacks.frame.length);
  const pending = [];
  stacks.caller.forEach((caller, stack) => {
    if (caller < 0) return void pending.push(stack);
    nextCallee[stack] = firstCallee[caller];
    firstCallee[caller] = stack;
  });
  tour = [];
  while (pending.length) {
    const step = pending.pop();
    tour.push(step);
    if (step < 0) continue;
    pending.push(~step);
    for (let callee = firstCallee[step]; callee >= 0; callee = nextCallee[callee])
      pending.push(callee);
  }
  return tour;
}
