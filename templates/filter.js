// The choice of processes, threads and device columns.

const hasHosts = new Set(profile.processes.map((process) => process.host)).size > 1;

function processLabel(index) {
  const { name, pid, host } = profile.processes[index];
  return `${name} (${hasHosts && host ? `${host}, ` : ""}pid ${pid})`;
}

/** Under each heading, the choices by name, each with its processes. */
function processChoices() {
  const [roles, ranks, each] = [new Map(), new Map(), new Map()];
  profile.processes.forEach(({ role, rank }, index) => {
    getOrAdd(roles, `every ${role}`, () => []).push(index);
    if (rank !== null) getOrAdd(ranks, `rank ${rank} and its workers`, () => []).push(index);
    getOrAdd(each, processLabel(index), () => []).push(index);
  });
  const several = (choices) => [...choices].filter(([, members]) => members.length > 1);
  return { Roles: several(roles), Ranks: several(ranks), Processes: [...each] };
}

function processSelect() {
  const members = [null];
  const groups = Object.entries(processChoices()).map(([label, choices]) => {
    const options = choices.map(([name, indexes]) =>
      option(members.push(new Set(indexes)) - 1, name),
    );
    return options.length > 0 && element("optgroup", { label }, options);
  });
  const attributes = { id: "filter-process", "aria-label": "Process" };
  const select = element("select", attributes, option(0, "All processes"), groups);
  return { select, chosen: () => members[select.value] };
}

function deviceSelect() {
  const { device_columns: ids, most_device_columns: most } = profile;
  const pages = range(Math.ceil(ids.length / most)).map((page) => {
    const some = ids.slice(page * most, (page + 1) * most);
    return option(page, some.length > 1 ? `${some[0]} to ${some.at(-1)}` : some[0]);
  });
  const attributes = { id: "filter-devices", "aria-label": "Device columns" };
  const select = element("select", attributes, option(-1, "All devices"), pages);
  const chosen = () => {
    if (ids.length <= most) return range(ids.length);
    const page = Number(select.value);
    return page < 0 ? null : range(ids.length).slice(page * most, (page + 1) * most);
  };
  return { select, chosen, isNeeded: ids.length > most };
}

/** Calls `show` with a View, now and whenever the choice changes. Returns a way to clear it. */
function startFilter(show) {
  const [process, device] = [processSelect(), deviceSelect()];
  const thread = element("select", { id: "filter-thread", "aria-label": "Thread" });
  const hasCosts = costs.stack.length > 0;
  const threadNames = (threads) => [
    ...new Set(threads.map((index) => profile.threads[index].name)),
  ];
  const everyThread = range(profile.threads.length);
  const allNames = threadNames(everyThread);

  function update() {
    const processes = process.chosen();
    let threads = everyThread.filter(
      (index) => processes?.has(profile.threads[index].process) ?? true,
    );
    const offered = threadNames(threads);
    const name = offered.find((each) => each === allNames[thread.value]);
    fill(
      thread,
      option(-1, "All threads"),
      offered.map((each) => option(allNames.indexOf(each), each)),
    );
    thread.value = allNames.indexOf(name);
    if (name !== undefined)
      threads = threads.filter((index) => profile.threads[index].name === name);
    const view = new View(processes || name !== undefined ? new Set(threads) : null, processes);
    view.deviceColumns = device.chosen();
    document.body.classList.toggle("filtered", view.threads !== null);
    show(view);
  }

  fill(
    byId("filter"),
    hasCosts && profile.processes.length > 1 && process.select,
    hasCosts && allNames.length > 1 && thread,
    device.isNeeded && device.select,
  );
  byId("filter").addEventListener("change", update);
  update();
  return () => {
    process.select.value = 0;
    thread.value = -1;
    update();
  };
}
