"""Events as people read them: one view of each, rendered as chat text or as an audit report."""
