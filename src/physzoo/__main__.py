from physzoo.cli import main

raise SystemExit(main())
