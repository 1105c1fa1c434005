"""The web inbox and log viewer. No page depends on which node served the page before it."""
