// Numbers are written as scaleprof/_reports/figures.py writes them. null is unknown.

const UNKNOWN = "unknown";

function fixed(value, decimals) {
  // Python rounds an exact half to the even digit, and toFixed rounds it up.
  const scaled = value * 10 ** decimals;
  const isHalfAboveEven = Number.isInteger(value * 2 ** (decimals + 1)) && scaled % 2 === 0.5;
  return (isHalfAboveEven ? (scaled - 0.5) / 10 ** decimals : value).toFixed(decimals);
}

const grouped = (digits) => String(digits).replace(/\B(?=(\d{3})+$)/g, ",");
const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;

function quantity(value, unit) {
  if (value === null) return UNKNOWN;
  if (value === 0) return `0 ${unit}`;
  const decimals = value < 0.9995 ? 3 : value < 9.995 ? 2 : value < 99.95 ? 1 : 0;
  return `${decimals ? fixed(value, decimals) : grouped(fixed(value, 0))} ${unit}`;
}

function withUnit(value, step, units) {
  if (value === null) return UNKNOWN;
  let exponent = 0;
  for (; Math.round(value) >= step && exponent < units.length - 1; exponent++) value /= step;
  return quantity(value, units[exponent]);
}

function percent(pct, decimals = 0) {
  if (pct === null) return UNKNOWN;
  const digits = fixed(pct, decimals);
  return pct > 5e-7 && Number(digits) === 0 ? `<${10 ** -decimals}%` : `${digits}%`;
}

function size(bytes) {
  if (bytes !== null && bytes < 1024) return `${Math.round(bytes)} B`;
  return withUnit(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
}

const seconds = (value) => (value > 0 && value < 0.0005 ? "<0.001 s" : quantity(value, "s"));

function fineSeconds(value) {
  if (!value || value >= 0.9995) return seconds(value);
  if (value >= 0.0009995) return quantity(value * 1e3, "ms");
  return value >= 0.95e-6 ? `${fixed(value * 1e6, 0)} us` : "<1 us";
}

const share = (part, whole) => (whole ? percent((100 * part) / whole, 1) : UNKNOWN);
const sizeChange = (bytes) =>
  bytes ? (bytes > 0 ? "+" : "-") + size(Math.abs(bytes)) : size(bytes);
const energy = (joules) => withUnit(joules, 1000, ["J", "kJ", "MJ", "GJ"]);
const power = (watts) => quantity(watts, "W");
