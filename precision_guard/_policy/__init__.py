"""Which modules have which cure: the policy, its stored forms, and the search for the cheapest one."""
