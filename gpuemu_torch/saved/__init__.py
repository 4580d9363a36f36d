"""Failed torch calls as data: graphs, traces, modules and the settings of the compiler."""
