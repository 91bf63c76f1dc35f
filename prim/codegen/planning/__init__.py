"""What every planner uses: geometry, scratch, threads' shares and the list of stages."""
