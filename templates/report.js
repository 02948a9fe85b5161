// Starts the parts that this profile's page has, and follows its links.

document.body.classList.add("has-script");

const start = (id, starter) => (byId(id) ? starter() : null);
const linesPart = start("lines-table", startLines);
const sourcePart = start("source", startSource);
const parts = [
  linesPart,
  start("timeline", startTimeline),
  sourcePart,
  start("flame", startFlame),
  start("functions", startFunctions),
].filter(Boolean);
const clearFilter = startFilter((view) => parts.forEach((part) => part.show(view)));

document.querySelectorAll("table.sortable").forEach(makeSortable);
document.querySelectorAll("[data-first]").forEach(shorten);
for (const link of document.querySelectorAll("a[data-line]:not([href])")) link.href = "#lines";

const sectionLink = (section) =>
  element("a", { href: `#${section.id}` }, section.querySelector("h2").textContent);
fill(byId("contents"), [...document.querySelectorAll("main > section")].map(sectionLink));

function revealLine(line) {
  if (sourcePart?.reveal(line) || linesPart?.reveal(line)) return;
  clearFilter();
  if (linesPart && !linesPart.reveal(line)) goTo(byId("lines"));
}

// In an <iframe srcdoc>, the browser would take "#lines" for an address of the page around it.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link) return;
  event.preventDefault();
  if (link.dataset.line) revealLine(Number(link.dataset.line));
  else goTo(byId(link.getAttribute("href").slice(1)));
});
