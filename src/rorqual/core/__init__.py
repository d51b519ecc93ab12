"""What all layers share: requests, events, errors, options, and the policy of fair shares."""
