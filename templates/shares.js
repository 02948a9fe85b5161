// Shares of time over the chosen threads, by the rules of scaleprof/_reports/shares.py.

const MOST_RANK_RUNS = 3;
const HAS_THREADS = costs.stack.length > 0;
const WALL_HEADING = HAS_THREADS ? "of thread" : profile.from_trace ? "of trace" : "of run";

const cpuHeading = (view) => (view.threads ? "of chosen CPU" : profile.cpu_heading);
const processOf = (thread) => profile.processes[profile.threads[thread].process];
const ownName = (thread) => (profile.threads[thread].is_main ? "" : profile.threads[thread].name);

function ranksName(ranks) {
  const runs = [];
  for (const rank of ranks.sort((a, b) => a - b)) {
    if (runs.at(-1)?.[1] === rank - 1) runs.at(-1)[1] = rank;
    else runs.push([rank, rank]);
  }
  if (runs.length > MOST_RANK_RUNS) return `${ranks.length} ranks`;
  const numbers = runs.map(([low, high]) => (low === high ? low : `${low}-${high}`));
  return `${ranks.length > 1 ? "ranks" : "rank"} ${numbers.join(", ")}`;
}

/** For processes of one role. */
function processesName(processes) {
  if (processes.length === 1) return processes[0].name;
  const ranks = [...new Set(processes.map((process) => process.rank))];
  const { role, is_rank } = processes[0];
  if (is_rank) return ranksName(ranks);
  const name = role.replace(/worker$/, "workers").replace(/process$/, "processes");
  return ranks.length > 1 || ranks[0] === null ? name : `rank ${ranks[0]}'s ${name}`;
}

function threadsName(threads) {
  const [process, own] = [processesName(threads.map(processOf)), ownName(threads[0])];
  const name = !own ? process : profile.processes.length < 2 ? own : `${process}: ${own}`;
  const most = profile.longest_name;
  return name.length > most ? `${name.slice(0, most - 3)}...` : name;
}

/** Pairs of a thread and its seconds, for those of one role and name that have the most. */
function foremost(rowCosts, amounts) {
  const alike = new Map();
  for (const cost of rowCosts.filter((each) => amounts[each] > 0)) {
    const thread = costs.thread[cost];
    const ofKind = getOrAdd(alike, `${processOf(thread).role}\n${ownName(thread)}`, () => new Map());
    ofKind.set(thread, (ofKind.get(thread) ?? 0) + amounts[cost]);
  }
  const [most = []] = sorted([...alike.values()], (each) => sum([...each.values()]), true);
  const pairs = [...most];
  const least_s = largest(pairs.map(([, time_s]) => time_s)) / 2;
  return pairs.filter(([thread, time_s]) => !processOf(thread).is_rank || time_s >= least_s);
}

/** The shares of a table whose rows are lines, or groups of them as `rowOfLine` says. */
class Shares {
  constructor(view, figures, rowOfLine = (line) => line) {
    Object.assign(this, { view, figures, costsOfRow: new Map() });
    costs.line.forEach((line, cost) => {
      if (line >= 0 && view.has(cost))
        getOrAdd(this.costsOfRow, rowOfLine(line), () => []).push(cost);
    });
    this.runningHeading = profile.from_trace ? WALL_HEADING : cpuHeading(view);
  }

  running(row) {
    const time_s = this.figures.cpu[row];
    if (profile.from_trace) return this.wall(row, time_s, costFigures.cpu);
    return share(time_s, this.view.cpu_s);
  }

  waiting(row) {
    return this.wall(row, this.figures.of("wait_s", row), costFigures.columns.wait_s ?? []);
  }

  wall(row, time_s, amounts) {
    if (!HAS_THREADS) return share(time_s, profile.elapsed_s);
    const pairs = foremost(this.costsOfRow.get(row) ?? [], amounts);
    if (!pairs.length) return UNKNOWN;
    const threads = pairs.map(([thread]) => thread);
    const wall_s = sum(threads.map((thread) => profile.threads[thread].wall_s));
    return `${share(sum(pairs.map(([, each]) => each)), wall_s)} of ${threadsName(threads)}`;
  }
}
