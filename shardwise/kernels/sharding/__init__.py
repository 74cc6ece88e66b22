"""From a module and a plan to a sharded model that trains. `sharder` is the way in."""
