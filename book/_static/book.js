// What the theme leaves undone for readers who use a keyboard or a screen reader.
document.addEventListener("DOMContentLoaded", () => {
  for (const toggle of document.querySelectorAll(".bd-links summary")) {
    toggle.ariaLabel = `Pages under ${toggle.closest("li").querySelector("a").textContent}`;
  }
  for (const scroller of document.querySelectorAll("div.math, .cell_output .text_html")) {
    scroller.tabIndex = 0;
  }
});
