// The tree behind the flame graph. A box is a frame, an import, a group of threads or the whole.

const isImportFrame = frames.file.map((file) =>
  files[file].path.startsWith("<frozen importlib._bootstrap"),
);
// These may hide the user's frames, so they do not vanish into a run of library frames.
const isOwnFold = frames.file.map((file) => files[file].path === profile.stand_ins.rare);
const IMPORT_KEY = -1;

class Box {
  constructor(parent, kind, frame, label = null) {
    // Object.assign is several times slower, and a large profile has 100,000 boxes.
    this.parent = parent;
    this.kind = kind;
    this.frame = frame;
    this.label = label;
    this.total = 0;
    this.children = null;
    this.hides = false;
    this.depth = parent ? parent.depth + 1 : 0;
  }

  get name() {
    return this.label ?? frameName(this.frame);
  }

  /** A narrow box shows only its start, so the user's frames begin with their place. */
  get caption() {
    if (this.kind !== "own") return this.name + (this.hides ? " \u2026" : "");
    return `${framePlace(this.frame)} ${frameFunction(this.frame).replace(/^<module>$/, "")}`;
  }

  child(key, kind, frame, label) {
    this.children ??= new Map();
    let found = this.children.get(key);
    if (!found) this.children.set(key, (found = new Box(this, kind, frame, label)));
    return found;
  }

  /** Widest first. */
  get sortedChildren() {
    return (this.inOrder ??= [...(this.children?.values() ?? [])].sort(
      (a, b) => b.total - a.total,
    ));
  }
}

/** A run of library frames folds into its first, and an import into one box. */
function boxAbove(caller, frame, folds) {
  if (frames.is_user[frame]) return caller.child(frame, "own", frame);
  const isImport = isImportFrame[frame] || caller.kind === "import";
  if (isOwnFold[frame] && !isImport) return caller.child(frame, "library", frame);
  if (!folds) return caller.child(frame, isImport ? "import" : "library", frame);
  if (caller.kind === "import") return caller;
  if (isImport) return caller.child(IMPORT_KEY, "import", -1, "import");
  if (caller.kind !== "library") return caller.child(frame, "library", frame);
  caller.hides = true;
  return caller;
}

/** Threads of one role and name share a group. A job with only one group needs no box for it. */
function threadGroups(root) {
  const hasRoles = new Set(profile.processes.map((process) => process.role)).size > 1;
  const labels = profile.threads.map(({ process, name }) => {
    const role = profile.processes[process]?.role;
    return hasRoles ? `${role}: ${name}` : name;
  });
  const isSingle = new Set(labels).size < 2;
  return (thread) => (isSingle ? root : root.child(labels[thread], "group", -1, labels[thread]));
}

/** `boxes` has, for each group, the box of each of its stacks. */
function flameTree(view, amounts, folds) {
  const root = new Box(null, "group", -1, "all");
  const groupOf = threadGroups(root);
  const boxes = new Map();

  function boxOf(group, stack) {
    const known = getOrAdd(boxes, group, () => []);
    const unseen = [];
    for (; stack >= 0 && !known[stack]; stack = stacks.caller[stack]) unseen.push(stack);
    let box = known[stack] ?? group;
    for (const each of unseen.reverse())
      known[each] = box = boxAbove(box, stacks.frame[each], folds);
    return box;
  }

  costs.stack.forEach((stack, cost) => {
    if (!(amounts[cost] > 0 && view.has(cost))) return;
    let box = boxOf(groupOf(costs.thread[cost]), stack);
    const frame = stacks.frame[stack];
    // The frame in which a folded run ends says what the library was doing.
    if (box.kind === "library" && box.frame !== frame) box = box.child(frame, "library", frame);
    box.total += amounts[cost];
  });
  const order = [root];
  for (const box of order) box.children?.forEach((child) => order.push(child));
  for (const box of order.reverse()) if (box.parent) box.parent.total += box.total;
  return { root, boxes };
}

/** The boxes that show or hide a matching frame, and the amount of the stacks that have one. */
function flameMatches(tree, view, amounts, words) {
  const isMatch = range(frames.file.length).map(
    (frame) =>
      `${frameFunction(frame)} ${files[frames.file[frame]].path}:${frames.number[frame]}`
        .toLowerCase()
        .includes(words) || frameName(frame).toLowerCase().includes(words),
  );
  const holders = new Set();
  for (const known of tree.boxes.values()) {
    known.forEach((box, stack) => isMatch[stacks.frame[stack]] && holders.add(box));
  }
  const hasMatch = [];
  stacks.frame.forEach((frame, stack) =>
    hasMatch.push(isMatch[frame] || hasMatch[stacks.caller[stack]]),
  );
  const total = sum(
    costs.stack.map((stack, cost) =>
      hasMatch[stack] && view.has(cost) ? Math.max(0, amounts[cost]) : 0,
    ),
  );
  return { total, has: (box) => isMatch[box.frame] || holders.has(box) };
}
