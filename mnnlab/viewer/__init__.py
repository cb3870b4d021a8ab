"""The viewer: one offline HTML file in which to look up any gene."""
