// Draws the flame graph, with callers above, and lets the reader zoom and search.

const BOX_HEIGHT = 21;
const LEAST_BOX_WIDTH = 3;
const LEAST_LABELLED_WIDTH = 24;
const MOST_BOXES = 1500;

const CPU_KEYS = [...CPU_KINDS.map(([key]) => key), "import_cpu_s"];
const WAIT_KEYS = ["wait_s", "import_wait_s"];
// A task's awaiting overlaps the time of threads and of other tasks, so it is never added to them.
const FLAME_MEASURES = [
  { name: `${RUNNING} and waiting`, keys: [...CPU_KEYS, ...WAIT_KEYS], write: duration },
  { name: `${RUNNING} time`, keys: CPU_KEYS, write: duration },
  { name: "Waiting", keys: WAIT_KEYS, write: duration },
  { name: "Awaited by tasks", keys: ["await_s"], write: duration },
  { name: "Memory at peak", keys: ["memory_at_peak_bytes"], write: size },
  { name: "Memory gained", keys: ["memory_growth_bytes"], write: size },
  { name: "Mapped pages gained", keys: ["mapped_growth_bytes"], write: size },
];

const FOLDS = new Map([
  [profile.stand_ins.brief, "Library calls that are too brief to list are folded here."],
  [profile.stand_ins.recursive, "Further calls of functions on this stack are folded here."],
  [profile.stand_ins.rare, "Calls that are too rare to list are folded here."],
  [profile.stand_ins.generated, "Rare code that the job generated is summed here."],
]);

function startFlame() {
  const [graph, select, fold, search] = ["graph", "measure", "fold", "search"].map((id) =>
    byId(`flame-${id}`),
  );
  const isMeasured = ({ keys }) => keys.some((key) => costs.figures[key]);
  const measures = FLAME_MEASURES.filter((each, place) => place === 0 || isMeasured(each));
  fill(
    select,
    measures.map((each, place) => option(place, each.name)),
  );
  let view, amounts, tree, zoomed, matches;
  let buttons = new Map();
  const boxOfButton = new WeakMap();

  function amountText(amount) {
    const { keys, write } = measures[select.value];
    const isCpu = keys === CPU_KEYS && !profile.from_trace;
    const [whole, name] = isCpu ? [view.cpu_s, cpuHeading(view)] : [tree.root.total, "of the graph"];
    return `${write(amount)}, ${share(amount, whole)} ${name}`;
  }

  function build() {
    amounts = costFigures.added(measures[select.value].keys);
    tree = flameTree(view, amounts, fold.checked);
    zoomed = tree.root;
    find();
    describe(zoomed);
  }

  function find() {
    const words = search.value.trim().toLowerCase();
    matches = words ? flameMatches(tree, view, amounts, words) : null;
    byId("flame-matches").textContent = !matches
      ? ""
      : matches.total
        ? `Matches: ${amountText(matches.total)}`
        : "No match";
    draw();
  }

  function addButton(box, left, width, graphWidth) {
    const isAbove = box.depth < zoomed.depth;
    const classes = [
      box.kind,
      isAbove && "above",
      matches && (matches.has(box) ? "match" : "other"),
    ];
    const style = `left:${100 * left}%;width:${100 * width}%;top:${box.depth * BOX_HEIGHT}px`;
    const attributes = {
      style,
      tabindex: box === zoomed ? 0 : -1,
      "aria-label": `${box.name}: ${amountText(box.total)}`,
    };
    const label = width * graphWidth >= LEAST_LABELLED_WIDTH && box.caption;
    const button = element(["button", ...classes.filter(Boolean)].join("."), attributes, label);
    buttons.set(box, button);
    boxOfButton.set(button, box);
  }

  function draw() {
    const graphWidth = graph.clientWidth || 1000;
    buttons = new Map();
    for (let box = zoomed.parent; box; box = box.parent) addButton(box, 0, 1, graphWidth);
    const queue = [[zoomed, 0, 1]];
    for (let [box, left, width] of queue) {
      addButton(box, left, width, graphWidth);
      for (const child of box.sortedChildren) {
        const childWidth = child.total / zoomed.total;
        if (childWidth * graphWidth < LEAST_BOX_WIDTH || queue.length >= MOST_BOXES) break;
        queue.push([child, left, childWidth]);
        left += childWidth;
      }
    }
    graph.style.height = `${(queue.at(-1)[0].depth + 1) * BOX_HEIGHT}px`;
    fill(graph, [...buttons.values()]);
  }

  function describe(box) {
    const line = frames.line[box.frame] ?? -1;
    const place = box.frame < 0 ? "" : framePlace(box.frame);
    fill(
      byId("flame-detail"),
      element("b", null, box.label ?? frameFunction(box.frame)),
      " ",
      line >= 0 && place ? lineLink(line) : place,
      ` ${tree.root.total ? amountText(box.total) : "has none of this"} `,
      FOLDS.get(box.frame < 0 ? "" : frameFunction(box.frame)) ??
        (line >= 0 && code(linePieces(line))),
    );
  }

  function zoom(box) {
    zoomed = box;
    draw();
    buttons.get(box).focus();
  }

  function neighbour(box, key) {
    if (key === "ArrowUp") return box.parent;
    if (key === "ArrowDown") return box.sortedChildren.find((child) => buttons.has(child));
    const row = [...buttons.keys()].filter((each) => each.depth === box.depth);
    return row[row.indexOf(box) + (key === "ArrowLeft" ? -1 : 1)];
  }

  const onBox = (type, act) =>
    graph.addEventListener(
      type,
      (event) => boxOfButton.has(event.target) && act(boxOfButton.get(event.target), event),
    );
  onBox("click", zoom);
  onBox("pointerover", describe);
  onBox("focusin", describe);
  onBox("keydown", (box, event) => {
    if (event.key === "Escape") zoom(tree.root);
    if (!event.key.startsWith("Arrow")) return;
    event.preventDefault();
    buttons.get(neighbour(box, event.key))?.focus();
  });
  graph.addEventListener("pointerleave", () => describe(zoomed));
  select.addEventListener("change", build);
  fold.addEventListener("change", build);
  search.addEventListener("input", find);
  onWidth(graph, draw);

  function show(newView) {
    view = newView;
    build();
  }

  return { show };
}
