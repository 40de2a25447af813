"""The peers and the chart, for the benchmarks beside this folder."""
