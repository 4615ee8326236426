"use strict";

document.getElementById("zoom").addEventListener("input", (event) => {
  const track = document.getElementById("track");
  const view = track.parentElement;
  const middle = (view.scrollLeft + view.clientWidth / 2) / track.offsetWidth;
  track.style.width = `${100 * 2 ** event.target.value}%`;
  view.scrollLeft = middle * track.offsetWidth - view.clientWidth / 2;
});

document.getElementById("stage")?.addEventListener("change", (event) => {
  document.querySelectorAll(".memory").forEach((chart, index) => {
    chart.hidden = index !== event.target.selectedIndex;
  });
});

for (const field of document.querySelectorAll("input[type=search]")) {
  field.addEventListener("input", () => {
    const section = field.closest("section");
    section.querySelector("details")?.setAttribute("open", "");
    for (const row of section.querySelectorAll("tbody tr")) {
      row.hidden = !row.textContent.toLowerCase().includes(field.value.trim().toLowerCase());
    }
  });
}
