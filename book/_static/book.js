// What the theme leaves undone for readers who use a keyboard or a screen reader.
document.addEventListener("DOMContentLoaded", () => {
  for (const toggle of document.querySelectorAll(".bd-links summary")) {
    toggle.ariaLabel = `Pages under ${toggle.closest("li").querySelector("a").textContent}`;
  }
  for (const scroller of document.querySelectorAll("div.math, .cell_output .text_html")) {
    scroller.tabIndex = 0;
  }
  for (const citation of document.querySelectorAll(".citation-list > *")) citation.role = "listitem";
  // On a resize the theme makes wide code and tables focusable, so unfolding must count as one.
  document.addEventListener("toggle", () => window.dispatchEvent(new Event("resize")), true);
});
