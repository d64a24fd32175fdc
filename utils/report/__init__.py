"""What a run shows of itself: tables, plots and drawn images."""
