from jkv.cli import main

raise SystemExit(main())
