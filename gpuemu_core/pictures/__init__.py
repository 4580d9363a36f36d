"""Drawing where a result is wrong, in a terminal and in a page."""
