"use strict";
// The page is whole without this script, which adds readouts and hides runs. Text enters only as text nodes.
const tip = document.getElementById("tip");
const legend = [...document.querySelectorAll("nav label")];

function show(event, lines) {
  tip.replaceChildren(...lines.map((parts) => {
    const line = document.createElement("div");
    line.append(...parts);
    return line;
  }));
  tip.hidden = !lines.length;
  const beside = (at, size, room) => `${Math.max(0, at + size + 20 < room ? at + 14 : at - size - 14)}px`;
  tip.style.left = "0";
  tip.style.left = beside(event.clientX, tip.offsetWidth, document.documentElement.clientWidth);
  tip.style.top = beside(event.clientY, tip.offsetHeight, innerHeight);
}

function follow(element, linesAt) {
  for (const name of ["pointermove", "pointerdown"]) {
    element.addEventListener(name, (event) => show(event, linesAt(event)));
  }
  element.addEventListener("pointerleave", () => { tip.hidden = true; });
}

for (const box of document.querySelectorAll("nav input")) {
  box.addEventListener("change", () => {
    for (const part of document.querySelectorAll(`[data-run="${box.value}"]`)) part.classList.toggle("off", !box.checked);
  });
}

for (const chart of document.querySelectorAll(".chart")) {
  const lines = [...chart.querySelectorAll("g")].map((group) => [group, JSON.parse(group.dataset.points)]);
  const nearest = (points, to) => points.reduce((a, b) => (Math.abs(b[0] - to) < Math.abs(a[0] - to) ? b : a));
  follow(chart, (event) => {
    const shown = lines.filter(([group]) => !group.classList.contains("off"));
    if (!shown.length) return [];
    const pointer = new DOMPoint(event.clientX, event.clientY).matrixTransform(chart.getScreenCTM().inverse());
    const [position, x] = nearest(shown.flatMap(([, points]) => points), pointer.x);
    chart.querySelector(".cursor").setAttribute("transform", `translate(${position})`);
    const reached = shown.filter(([, points]) => points[0][0] - 2 <= position && position <= points.at(-1)[0] + 2);
    return [[`${document.body.dataset.axis} ${x.toLocaleString("en")}`], ...reached.map(([group, points]) => {
      const [, ownX, y] = nearest(points, position);
      const [, key, name] = [...legend[group.dataset.run].children].map((part) => part.cloneNode(true));
      const value = y === null ? "not finite" : `${y} ${chart.dataset.unit}`;
      return [key, name, `: ${value}${ownX === x ? "" : ` at ${ownX.toLocaleString("en")}`}`];
    })];
  });
}

function cellText(level, figure) {
  const { levels, bestDb, decades } = document.querySelector(".ramp").dataset;
  const sound = 1 - (level - 1) / (levels - 1);
  if (!level) return "not rounded, or not measured";
  if (figure === "snr_db") return `${(bestDb * sound).toFixed(1)} dB${sound === 1 ? " or more" : sound ? "" : " or less"}`;
  const { top } = document.querySelector(`.ramp .${figure}`).dataset;
  const percent = Number((100 * top * 10 ** (-decades * sound)).toPrecision(2));
  return `${percent}%${sound === 1 ? " or less" : sound || percent === 100 ? "" : " or more"}`;
}

function layerText(level, { low, high, levels }) {
  return level ? `about ${Number((low * (high / low) ** ((level - 1) / (levels - 1))).toPrecision(3))}` : "not measured";
}

for (const image of document.querySelectorAll(".cells img")) {
  const rows = JSON.parse(image.closest("figure").dataset.rows);
  const columns = JSON.parse(image.closest("[data-columns]").dataset.columns);
  const { axis = "iteration" } = image.closest("figure").dataset;
  const cells = atob(image.dataset.cells);
  const index = (share, list) => Math.max(0, Math.min(list.length - 1, Math.floor(share * list.length)));
  follow(image, (event) => {
    const row = index(event.offsetY / image.height, rows);
    const column = index(event.offsetX / image.width, columns);
    const level = cells.charCodeAt(row * columns.length + column);
    const text = image.dataset.low ? layerText(level, image.dataset) : cellText(level, image.className);
    return [[`${rows[row]}, ${axis} ${columns[column]}`], [text]];
  });
}
