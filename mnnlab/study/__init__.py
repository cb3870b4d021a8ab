"""Plan and execute report notebooks, and render them as HTML. The analysis is in the templates."""
