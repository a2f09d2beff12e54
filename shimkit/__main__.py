from shimkit.cli import main

raise SystemExit(main())
