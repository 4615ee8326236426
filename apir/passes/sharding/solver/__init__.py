"""Layouts by optimization, for the axes that have neither a role nor an annotation."""
