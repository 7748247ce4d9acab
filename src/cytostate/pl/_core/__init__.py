"""Layout, colors, text and input readers that the plots share."""
