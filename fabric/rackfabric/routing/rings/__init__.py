"""Find rings in the wiring of an imported graph. A ring is an array of each member's successor."""
