"""Points, parameters, schedules, outcomes and validation, which the other packages build on."""
