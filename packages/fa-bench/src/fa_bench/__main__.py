from fa_bench.cli import main

raise SystemExit(main())
