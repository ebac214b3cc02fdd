"use strict";
// Tables sort by a click on a heading. A cell such as "1.5 ms" or "$2.4M" sorts by its value.
{
  const PREFIXES = { n: 1e-9, u: 1e-6, m: 1e-3, k: 1e3, K: 1e3, M: 1e6, G: 1e9, T: 1e12, P: 1e15 };
  const TIMES = { min: 60, h: 3600, d: 86400, day: 86400, days: 86400, y: 31557600 };

  function valueOf(text) {
    const found = /^([-+]?)(\$?)([\d,]*\.?\d+(?:e[-+]?\d+)?) ?([A-Za-z]*)/.exec(text);
    if (!found) return NaN;
    const [, sign, dollars, digits, unit] = found;
    const prefix = PREFIXES[unit[0]] ?? 1;
    let scale = TIMES[unit] ?? (unit.length > 1 ? prefix : 1);
    if (dollars || unit === "M") scale = unit === "B" ? 1e9 : prefix;
    if (unit[1] === "i" && unit !== "min") scale = 1024 ** (Math.log10(prefix) / 3);
    return Number(sign + digits.replaceAll(",", "")) * scale;
  }

  function compare(first, second) {
    const [a, b] = [valueOf(first), valueOf(second)];
    if (isNaN(a) && isNaN(b)) return first.localeCompare(second, "en", { numeric: true });
    return isNaN(a) - isNaN(b) || a - b;
  }

  function sortBy(heading) {
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    const body = heading.closest("table").tBodies[0];
    const text = (row) => row.cells[heading.cellIndex].textContent;
    for (const other of heading.parentElement.cells) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    body.append(...[...body.rows].sort((a, b) => sign * compare(text(a), text(b))));
  }

  // Each heading holds a button, whose click by mouse or keyboard arrives here.
  for (const heading of document.querySelectorAll("th")) {
    heading.querySelector("button").disabled = false;
    heading.onclick = () => sortBy(heading);
  }

  // Paper cannot be clicked, so everything is unfolded for it but the charts' tables.
  addEventListener("beforeprint", () => document.querySelectorAll("details:not(.on-screen)").forEach((d) => (d.open = true)));
}
