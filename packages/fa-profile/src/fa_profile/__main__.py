from fa_profile.cli import main

raise SystemExit(main())
